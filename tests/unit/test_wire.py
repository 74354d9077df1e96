import socket

import pytest

from miraged import control, wire


@pytest.mark.parametrize(
    "body",
    [
        b"\x82\xa4type\xa4List\xa1x" + b"\x91" * 50_000 + b"\0",
        b"\x83\xa4type\xa6Create\xa6policy\xc4\0\xa7command\xdd\x7f\xff\xff\xff",
    ],
    ids=["deep", "vast"],
)
def test_a_message_built_to_exhaust_the_decoder_gets_the_one_error(body):
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(wire.WireError, match="malformed"):
        theirs.sendall(len(body).to_bytes(5, "little") + body)
        wire.Channel(ours, control.Request).receive()
