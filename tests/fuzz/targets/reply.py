"""What is left of a reply's head says nothing of framing, since the gate adds its own."""

import re

from miraged.gate.http import UNSIZED, parse_reply
from miraged.policy.normal import MalformedError
from tests.gate.test_any_bytes import SPLINTERS

SEEDS = [
    b'HTTP/1.1 200 OK\r\nContent-Length: 5\r\nETag: "a"\r\nConnection: keep-alive',
    b"HTTP/1.0 302\r\nLocation: /b\r\nTransfer-Encoding: chunked\r\nAlt-Svc: h3",
]
WORDS = SPLINTERS

# Clients variously end a line at a bare CR or LF, and allow blanks before the colon.
_FRAMING = re.compile(rb"(?i)[\r\n](content-length|transfer-encoding)[ \t]*:|\n\r?\n|[\r\n]\Z")


def check(data):
    try:
        reply = parse_reply(data.partition(b"\r\n\r\n")[0])
    except MalformedError:
        return False
    assert not _FRAMING.search(reply.head)
    assert not reply.chunked or reply.length == UNSIZED
    assert parse_reply(b"HTTP/1.1 " + reply.head).head == reply.head
    return True
