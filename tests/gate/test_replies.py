"""Replies that are costly to read."""

import pytest

from miraged.gate.limits import MAX_INTERIM
from tests.support.upstream import TcpServer

HOST = "raw.example.test"


def fetch(gate, reply):
    with TcpServer(lambda sock: (sock.recv(999), sock.sendall(reply))) as server:
        url = f"http://{HOST}:{server.port}/"
        return gate.open(allow=[{"url": url}], hosts={HOST: "127.0.0.1"}).get(url)


@pytest.mark.parametrize(("count", "status"), [(MAX_INTERIM, 200), (MAX_INTERIM + 1, 502)])
def test_interim_replies_are_limited(gate, count, status):
    final = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
    assert fetch(gate, b"HTTP/1.1 102 Wait\r\n\r\n" * count + final).status == status


def test_a_reply_in_tiny_chunks_is_paced_and_arrives_whole(gate):
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    assert fetch(gate, head + b"1\r\nx\r\n" * 200_000 + b"0\r\n\r\n").body == b"x" * 200_000


@pytest.mark.parametrize(
    ("line", "status"),
    [
        (b"A: b", 200),
        (b"A: b\nContent-Length: 0", 502),
        (b"A: b\rContent-Length: 0", 502),
        (b"A: b\n\nHTTP/1.1 200 A second reply", 502),
        (b"Transfer-Encoding : chunked", 502),
        (b" Transfer-Encoding: chunked", 502),
    ],
)
def test_upstream_cannot_hide_framing_from_the_gate(gate, line, status):
    reply = b"HTTP/1.1 200 OK\r\n%b\r\nContent-Length: 2\r\n\r\nhi" % line
    assert fetch(gate, reply).status == status
