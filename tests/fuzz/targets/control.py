"""A control message is refused with the one error, or survives being sent on."""

import socket
from contextlib import closing

from miraged import control, wire
from miraged.evidence.records import Mount
from miraged.gate.messages import FromGate, Report
from miraged.zones.messages import Program, Root
from tests.support.evidence import alert, denial, end

_CREATE = control.Create(
    name="a", policy=b"{}", env={b"A": b"b"}, root=Root(mounts=[Mount("/a", "/b", False)])
)
_MESSAGES = [
    _CREATE,
    control.Attach(_CREATE, True),
    control.Execute("a", Program([b"ls"], terminal=(24, 80))),
    control.Kill("a", 3),
    control.Notice(alert()),
    control.Ended("a", end(), 1, 2, 3),
    Report(1, [denial()]),
]
# Bodies alone, so that most inputs get past the framing.
SEEDS = [wire.frame(message, 0)[5:] for message in _MESSAGES]
WORDS = [b"\xa1x" + b"\x91" * 60, b"\xdd\xff\xff\xff\xff", b"\xdf\x7f\xff\xff\xff", b"\xd6\xff"]


def _received(data, expected):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(data)
    with closing(wire.Channel(ours, expected)) as channel:
        try:
            return channel.receive()[0]
        except (wire.WireError, EOFError):
            return None


def check(data):
    _received(data, control.Request)
    for expected in (control.Request, control.Answer, FromGate):
        if message := _received(len(data).to_bytes(5, "little") + data, expected):
            framed = wire.frame(message, 0)
            assert wire.frame(_received(framed, expected), 0) == framed
            return True
    return False
