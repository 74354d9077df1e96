"""HTTP/1.1 syntax (RFC 9112), strictly. Bytes in, values out.

A header block is kept as bytes in which each line *starts* with CRLF, so that blocks join by
concatenation and a field is found by one search.
"""

import re

import httptools
import msgspec

from miraged.gate.limits import MAX_FIELDS
from miraged.policy.normal import MalformedError

END = b"\r\n\r\n"
UNSIZED = -1
CHUNKED = b"\r\nTransfer-Encoding: chunked"

# No group here is possessive: Debian 12's Python 3.11.2 lets such a group match too much.
# request-line = method SP request-target SP HTTP-version
REQUEST_LINE = re.compile(rb"([A-Z][A-Z-]{0,31}) ([!-~\x80-\xff]++) HTTP/1\.([01])(?=\r\n)")
# field-line = field-name ":" OWS field-value OWS
_FIELD = re.compile(rb"\r\n([\w!#$%&'*+.^`|~-]++):([\t -~\x80-\xff]*+)")
_FIELDS = re.compile(rb"(?:%b)*" % _FIELD.pattern)
# As nearly every client writes them, and as the gate does.
_TIDY_FIELD = rb"\r\n[\w!#$%&'*+.^`|~-]++: (?![ \t])[\t -~\x80-\xff]*+(?<![ \t])"
_TIDY_FIELDS = re.compile(rb"(?:%b){0,%d}" % (_TIDY_FIELD, MAX_FIELDS))
_READ = re.compile(
    rb"""\r\n(?=[acehirtu])(
        host | content-length | transfer-encoding | connection | upgrade | expect
      | accept | accept-encoding | range | if-range | if-none-match | if-modified-since
    ):\ ([^\r]*+)""",
    re.IGNORECASE | re.VERBOSE,
)
# status-line = HTTP-version SP status-code SP [ reason-phrase ]
# A client would take a bare LF, a fold or a blank before a colon for a field that the gate missed.
_REPLY_HEAD = re.compile(
    rb"HTTP/1\.[01] [1-9][0-9][0-9](?: [^\r\n]*+)?(?:\r\n[!-9;-~]++:[^\r\n]*+)*"
)
_SINGLE = {b"host", b"content-length", b"transfer-encoding"}
_MAX_DIGITS = 18
_ONE = ord("1")

# Reply fields that concern one connection only. Those that the gate acts on are captured.
# Alt-Svc would send a client to HTTP/3.
_REPLY_HOP = re.compile(
    rb"""\r\n(?=[acktpu])(?:
        content-length: [ \t]*+ ([0-9]{1,18}+) [ \t]*+ (?![^\r])
      | (?: connection:\ keep-alive (?![^\r])
          | (?:keep-alive|alt-svc|upgrade|trailer|proxy-[a-z]+): [^\r]*+ )
      | ((?:connection|transfer-encoding|content-length): [^\r]*+)
    )""",
    re.IGNORECASE | re.VERBOSE,
)


class Fields(msgspec.Struct, eq=False):
    """A request's header block."""

    block: bytes  # With one blank after each colon, and none at the end of a value.
    values: dict[bytes, bytes]  # Those in _READ, by lower-case name. Commas join repeats.
    host: bytes
    origin: bytes  # How an http URL on that host starts. Empty with no Host.
    length: int  # Of the body; UNSIZED if it is chunked.
    close: bool


class Reply(msgspec.Struct, gc=False):
    status: int
    head: bytes  # From the status code on, with no framing or hop-by-hop field.
    length: int  # Content-Length, or UNSIZED.
    chunked: bool = False
    reusable: bool = True

    def get(self, name: bytes) -> bytes:
        """The first value of a field, given its name in lower case."""
        at = self.head.lower().find(b"\r\n%b:" % name)
        return self.head[at + len(name) + 3 :].partition(b"\r")[0].strip() if at >= 0 else b""

    @property
    def block(self) -> bytes:
        return self.head[len(self.head.partition(b"\r\n")[0]) :]


def without(block: bytes, names: bytes) -> bytes:
    """`names` is a pattern."""
    return re.sub(rb"(?i)\r\n(?:%b):[^\r]*" % names, b"", block)


def chunk(data: bytes, last: bool) -> bytes:
    framed = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
    return framed + b"0\r\n\r\n" if last else framed


def parse_fields(block: bytes) -> Fields:
    if not _TIDY_FIELDS.fullmatch(block):
        if not _FIELDS.fullmatch(block):
            raise MalformedError("bad_header", "a header line is malformed")
        if block.count(b"\n") > MAX_FIELDS:
            raise MalformedError("head_too_large", f"there are over {MAX_FIELDS} header lines")
        block = _FIELD.sub(lambda line: b"\r\n%b: %b" % (line[1], line[2].strip()), block)
    values: dict[bytes, bytes] = {}
    for spelling, value in _READ.findall(block):
        if (name := spelling.lower()) not in values:
            values[name] = value
        elif name in _SINGLE:
            raise MalformedError("bad_framing", f"{name.decode()} is given twice")
        else:
            values[name] += b", " + value
    close = b"close" in values.get(b"connection", b"").lower()
    host = values.get(b"host", b"")
    origin = b"http://%b/" % host if host else b""
    return Fields(block, values, host, origin, _body_length(values), close)


def _body_length(values: dict[bytes, bytes]) -> int:
    if (coding := values.get(b"transfer-encoding")) is None:
        length = values.get(b"content-length", b"0")
        if not length.isdigit() or len(length) > _MAX_DIGITS:
            raise MalformedError("bad_framing", "Content-Length is not a number")
        return int(length)
    if coding.lower() != b"chunked" or b"content-length" in values:
        raise MalformedError("bad_framing", "a body has a length, or is chunked, and nothing else")
    return UNSIZED


def parse_reply(head: bytes) -> Reply:
    if not _REPLY_HEAD.fullmatch(head):
        raise MalformedError("bad_reply", "the reply is not HTTP/1, or a header line is malformed")
    parts = _REPLY_HOP.split(head[9:])
    reply = Reply(int(head[9:12]), b"".join(parts[::3]), UNSIZED, False, head[7] == _ONE)
    for digits in parts[1::3]:
        if digits:
            if reply.length != UNSIZED and reply.length != int(digits):
                raise MalformedError("bad_reply", "the reply has two lengths")
            reply.length = int(digits)
    for field in parts[2::3]:
        if field:
            _frame(reply, *field.lower().split(b":", 1))
    return reply


def _frame(reply: Reply, name: bytes, value: bytes) -> None:
    if name == b"connection":
        reply.reusable &= b"close" not in value
    elif name == b"transfer-encoding" and value.strip() == b"chunked":
        reply.chunked, reply.length = True, UNSIZED
    else:
        raise MalformedError("bad_reply", f"the reply's {name.decode()} cannot be read")


class Chunks:
    """Decodes one chunked body, and drops its extensions and trailers."""

    def __init__(self) -> None:
        self.done = False
        self.overrun = False  # Bytes followed the body. llhttp does not say how many.
        self._pieces: list[bytes] = []
        self._parser = httptools.HttpResponseParser(self)
        self._parser.feed_data(b"HTTP/1.1 200 OK" + CHUNKED + END)

    def feed(self, data: bytes) -> bytes:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if not self.done:
                raise MalformedError("bad_framing", "the body's chunks are malformed") from None
            self.overrun = True
        decoded = b"".join(self._pieces)
        self._pieces.clear()
        return decoded

    def on_message_begin(self) -> None:
        self.overrun = self.done

    def on_body(self, data: bytes) -> None:
        if not self.done:
            self._pieces.append(data)

    def on_message_complete(self) -> None:
        self.done = True
