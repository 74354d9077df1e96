"""Limits on how long one piece of work holds up the rest, on clocks that only the test winds."""

import asyncio
import socket
import threading
from types import SimpleNamespace
from unittest.mock import Mock, patch

from miraged.daemon import disk
from miraged.gate import connection
from miraged.gate.turns import Turns
from miraged.wire import frame
from miraged.wire_async import AsyncChannel
from miraged.zones.messages import Failed
from tests.limits.trial import KIB, capped, each


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


def connect(channel, work):
    """A zone's connection, on which each byte is a request that calls `work`."""

    class Bytes(connection.Stage):
        def advance(self):
            self.connection.buffer = self.connection.buffer[1:]
            work(self.connection)
            return True

    made = connection.Connection(set(), Turns(channel), Bytes)
    with patch.object(connection, "CLOCK"):
        made.connection_made(Mock(is_closing=lambda: False))
    return made


async def turn(microseconds=0, sent=0):
    """A zone makes two requests, each at this cost, and then its neighbour makes one."""
    served, channel = [], SimpleNamespace(backlog=0)

    def work(made):
        served.append("zone")
        made.write(bytes(sent))

    with patch.object(
        connection, "perf_counter", lambda: served.count("zone") * microseconds / 1e6
    ):
        connect(channel, work).data_received(b"12")
        connect(channel, lambda _: served.append("neighbour")).data_received(b"1")
        await settle()
    assert sorted(served) == ["neighbour", "zone", "zone"]
    return "gave way" * (served[1] == "neighbour")


async def backlog(size):
    """A zone that has used its turn asks again, with `size` bytes queued behind a full socket."""
    served = []
    ours, theirs = socket.socketpair()
    with ours, theirs:
        channel = AsyncChannel(ours, None)
        theirs.setblocking(False)
        while not channel.backlog:
            channel.send(Failed("a" * KIB))
        overhead = len(frame(Failed("a" * 64 * KIB), 0)) - 64 * KIB
        channel.send(Failed("a" * (size - channel.backlog - overhead)))
        assert channel.backlog == size
        with patch.object(connection, "perf_counter", lambda: len(served) * 0.002):
            connect(channel, served.append).data_received(b"12")
            await settle()
            waited = len(served) == 1
            while channel.backlog:
                await asyncio.get_running_loop().sock_recv(theirs, size)
                await settle()
        channel.close()
    assert len(served) == 2
    return "waited" * waited


async def search(milliseconds):
    """The one sandbox is to blame, and measuring it takes this long."""
    loop, measured, hog = asyncio.get_running_loop(), threading.Event(), Mock(free_at_start=2)
    with (
        patch.object(loop, "time", return_value=0) as clock,
        patch.object(disk, "_used_by", lambda _: measured.wait()),
    ):
        found = asyncio.create_task(disk.find_hogs([hog], SimpleNamespace(size=1, free=0)))
        await settle()
        clock.return_value = milliseconds / 1000
        await settle()
        gave_up = found.done()
        measured.set()
        assert list(await found) == ([] if gave_up else [hog])
    return "gave up" * gave_up


def run(attempt):
    return lambda amount: asyncio.run(attempt(amount))


@each(
    ("gate", "2 ms a turn", 1999, run(turn), "gave way", 2),
    ("gate", "1 MB of download counted as 1 ms", 1_999_999, run(lambda n: turn(0, n)), "way", 2),
    ("gate", "has not read | 256 KiB", 256 * KIB, run(backlog), "waited"),
    ("threat-model", "no culprit is found in 5 s", 4999, run(search), "gave up", 2),
)
def test_work_goes_on_up_to_a_limit_and_not_past_it(limit):
    with capped():
        limit.check()
