"""The always-on service: how fast it stops a run, what it costs at idle, and 200 sandboxes."""

import socket
import time
from pathlib import Path

from benchmarks.common import cpu_seconds, mebibytes, milliseconds, row, workplace
from miraged import client, control
from miraged.evidence import clock
from miraged.evidence.records import State
from miraged.policy import model
from miraged.wire import Channel, close_all
from miraged.zones.messages import Exited, Failed, Program, Streams
from tests.support.instance import Instance

POLICY = model.encode(model.Policy(version=1))
SPELLS, SPELL_SECONDS = 5, 3
# It says when, and then sends a frame that the socket hooks should have stopped.
VIOLATE = b"""
import time; from socket import *
s = socket(type=SOCK_DGRAM); s.setsockopt(SOL_SOCKET, SO_BINDTODEVICE, b"eth0")
%b
print(time.time(), flush=True); s.sendto(b"x", ("127.0.0.9", 9)); time.sleep(9)
"""


def create(daemon: client.Client, name: str) -> None:
    daemon.call(control.Create(name=name, policy=POLICY, owned=True), control.Created)


def stop_delay(daemon: client.Client, first: bytes) -> float:
    create(daemon, "culprit")
    states: list[State] = []
    daemon.on_notice = lambda notice: states.append(getattr(notice, "record", None))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        program = Program([b"python3", b"-Sc", VIOLATE % first])
        daemon.call(control.Execute("culprit", program), control.Done, [theirs.fileno()])
        _, streams = Channel(ours, Streams | Exited | Failed).receive()
        while not (states and isinstance(states[-1], State)):
            daemon.receive()
        with open(streams[1], closefd=False) as output:
            delay = clock.seconds(states[-1].time) - float(output.readline())
        close_all(streams)
        daemon.call(control.Kill("culprit"), control.Done)
    return delay * 1000


def stops(daemon: client.Client, when: str, first: bytes = b"") -> None:
    delays = sorted(stop_delay(daemon, first) for _ in range(200))
    row(f"Violation to confirmed freeze, {when}", "ms", delays)
    row("  its 99th percentile", "ms", [delays[197]], at_most=50)


def idle(instance: Instance, when: str) -> None:
    """The supervisor and all its children: the gate, the launcher, and the analyst if it runs."""
    tasks = Path(f"/proc/{instance.daemon.pid}/task")
    time.sleep(2)
    children = (pid for file in tasks.glob("*/children") for pid in file.read_text().split())
    pids = [instance.daemon.pid, *map(int, children)]
    load, sizes = [], []
    for _ in range(SPELLS):
        before = cpu_seconds(*pids)
        time.sleep(SPELL_SECONDS)
        load.append(100 * (cpu_seconds(*pids) - before) / SPELL_SECONDS)
        sizes.append(sum(mebibytes(f"{pid}/smaps_rollup", "Pss") for pid in pids))
    row(f"CPU at idle, {when}", "% of a core", load, at_most=0.5)
    row(f"Memory at idle, {when}", "MiB, proportional", sizes, at_most=100)


def crowd(daemon: client.Client) -> None:
    before = mebibytes("meminfo", "MemAvailable")
    times = [milliseconds(lambda n=n: create(daemon, f"box{n}")) for n in range(199)]
    each = (before - mebibytes("meminfo", "MemAvailable")) / len(times)
    row("Create, the last 20 of 200 sandboxes", "ms", times[-20:], "the first 20", times[:20])
    row("Memory for each sandbox, the kernel's included", "MiB", [each])


def main() -> None:
    with workplace() as folder:
        instance = Instance(folder).start()
        try:
            daemon = client.connect(instance.state, start=False)
            create(daemon, "first")
            idle(instance, "1 sandbox")
            stops(daemon, "beside 1")
            stops(daemon, "just after an exec", b"import os; os.system('')")
            crowd(daemon)
            idle(instance, "200 sandboxes")
            stops(daemon, "beside 200")
            daemon.close()
        finally:
            instance.stop()


if __name__ == "__main__":
    main()
