"""Writes the header block that upstream gets, from a request that has been judged."""

import re
from functools import lru_cache

import msgspec

from miraged.gate.http import CHUNKED, UNSIZED, Fields
from miraged.gate.secret import Secret
from miraged.policy.matching import Decision, Rule
from miraged.policy.normal import Url

# The gate's own business; then fields that make some server act on another method, path or host
# than the one that was judged. Servers that follow CGI read "_" as "-".
_NEVER_SENT = b"""
    host connection keep-alive proxy proxy-* te trailer transfer-encoding content-length upgrade
    http2-settings expect
    forwarded x-method x-method-override x-http-method x-http-method-override x-host
    x-http-host-override x-original-* x-rewrite-* x-override-* x-forwarded-* x-envoy-*
"""
# With its own credentials beside the gate's, an agent could act under another account. And a
# reply that is compressed, or comes in ranges, could not be searched for the secret.
_NOT_WITH_A_SECRET = b"authorization cookie accept-encoding range if-range request-range"
_LINE_OVERHEAD = len("  HTTP/1.1\r\nHost: \r\n\r\n") - len("http://")
_IDENTITY = b"\r\nAccept-Encoding: identity"


class Order(msgspec.Struct, gc=False):
    """The gate's own request: all that upstream will be told."""

    method: str
    url: Url
    block: bytes  # With neither Host nor the secret.
    rule: Rule | None  # None for what audit mode lets through.
    secret: Secret | None
    has_body: bool
    hop: Url | None = None  # Where a redirect has led.

    @property
    def size(self) -> int:
        return head_size(self.method, str(self.url), self.block)


def head_size(method: str, url: str, block: bytes) -> int:
    return len(method) + len(url) + len(block) + _LINE_OVERHEAD


def repository_block(decision: Decision, fields: Fields, secret: Secret | None) -> bytes:
    """No value here is the agent's: it can only pick among a few."""
    assert decision.rule
    accept = decision.accept(fields.values.get(b"accept", b""))
    block = b"\r\nUser-Agent: miraged\r\nAccept: " + accept
    gzip = b"gzip" in fields.values.get(b"accept-encoding", b"")
    block += (
        b"\r\nAccept-Encoding: gzip" if gzip and not (secret or decision.package) else _IDENTITY
    )
    return block + b"".join(b"\r\n%b: %b" % pair for pair in decision.rule.headers)


@lru_cache
def _unsent(secret: bytes) -> re.Pattern[bytes]:
    """The lines to leave out. `secret` names a credential's field, in letters, digits, _ and -."""
    listed = b" ".join([_NEVER_SENT, _NOT_WITH_A_SECRET, secret]) if secret else _NEVER_SENT
    names = [name + b":" for name in listed.replace(b"_", b"-").split()]
    # Most lines are passed over by their first three letters, with no name tried.
    columns = zip(*(name[:3] for name in names), strict=False)
    start = b"".join(b"[%b_]" % re.escape(bytes(set(column))) for column in columns)
    choice = b"|".join(names).replace(b"-", b"[-_]").replace(b"*", b"[^:]*")
    return re.compile(rb"(?i)\r\n(?=%b)(?:%b)[^\r]*+" % (start, choice))


def forwarded_block(fields: Fields, secret: Secret | None) -> bytes:
    """For `url` and `git` rules, where the agent's headers count towards `upload`."""
    block = _unsent(secret.name if secret else b"").sub(b"", fields.block)
    if secret:
        block = _IDENTITY + block
    if fields.length == UNSIZED:
        return block + CHUNKED
    if b"content-length" in fields.values:
        return block + b"\r\nContent-Length: %d" % fields.length
    return block
