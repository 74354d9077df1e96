"""h11 frames a request that the gate accepts as the gate does, however the bytes are split."""

import h11

from miraged.gate.http import END, REQUEST_LINE, UNSIZED, Chunks, chunk, parse_fields
from miraged.policy.normal import MalformedError
from tests.gate.test_any_bytes import SPLINTERS

SEEDS = [
    b"GET http://a.test/ HTTP/1.1\r\nHost: a.test\r\nAccept: a\r\naccept: b\r\n\r\n",
    b"POST /api HTTP/1.0\r\nContent-Length: 5\r\nConnection: close\r\n\r\nhello",
    b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\nhi\r\n0\r\nT: 1\r\n\r\nGET",
]
WORDS = SPLINTERS


def _dechunked(pieces):
    chunks = Chunks()
    try:
        return b"".join(map(chunks.feed, pieces)), chunks.done
    except MalformedError:
        return None


def _names(head):
    return [line.partition(b":")[0] for line in head.split(b"\r\n")[1:]]


def check(data):
    head, whole, body = data.partition(END)
    if not whole or not (line := REQUEST_LINE.match(data)):
        return False
    try:
        fields = parse_fields(head[line.end() :])
    except MalformedError:
        return False
    if fields.length == UNSIZED:
        decoded = _dechunked([body])
        assert decoded == _dechunked(body[at : at + 3] for at in range(0, len(body), 3))
        if not decoded or not decoded[1]:
            return False
        body, framed = decoded[0], chunk(*decoded)
    elif len(framed := (body := body[: fields.length])) < fields.length:
        return False
    peer = h11.Connection(h11.SERVER)
    peer.receive_data(b"POST / HTTP/1.0" + fields.block + END + framed)
    request, *pieces, _ = [peer.next_event(), *_until_end(peer)]
    assert [name for name, _ in request.headers.raw_items()] == _names(head)
    assert dict(request.headers).get(b"host", b"") == fields.host
    assert parse_fields(fields.block).block == fields.block
    assert b"".join(piece.data for piece in pieces) == body and not peer.trailing_data[0]
    return True


def _until_end(peer):
    while isinstance(event := peer.next_event(), h11.Data):
        yield event
    assert isinstance(event, h11.EndOfMessage)
    yield event
