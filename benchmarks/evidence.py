"""Kernel events and other records into a signed log, checking a long one, and time to cosign."""

import itertools
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from multiprocessing import Process
from pathlib import Path

from benchmarks.common import milliseconds, row, turns, workplace
from miraged import client, control
from miraged.addresses import GATE_V4
from miraged.evidence import clock, state
from miraged.evidence import records as r
from miraged.evidence.note import checkpoint_in
from miraged.evidence.trust import Trust
from miraged.evidence.verify import Bundle
from miraged.kernel import layout
from miraged.kernel.libbpf import Map
from tests.support.anchors import WitnessProcess
from tests.support.evidence import Host, denial
from tests.support.instance import MIRAGED, Instance
from tests.support.machine import cgroup_of, saved_of

EVENTS, ROUNDS = 500_009, 5
MILLION = 1_000_000
# A child starts from its parent's peak, so the command needs a small parent.
PEAK = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss); sys.exit(status != 0)
"""


def scan(cgroup: Path, zones: int, sent: int) -> None:
    """Is refused at port after port, as fast as its zone has credit to itemise that."""
    (cgroup / "cgroup.procs").write_text("0")
    table, key = Map.by_id(zones), layout.ZONE_ID.pack(cgroup.stat().st_ino)
    targets = itertools.cycle([(GATE_V4, port) for port in range(1024, 1 << 16)])
    sock, last = socket.socket(type=socket.SOCK_DGRAM), sent + EVENTS
    while sent < last:
        credit = min(layout.ZONE.unpack(table[key])[2], last)
        if credit <= sent:
            time.sleep(0.0001)
        for target in itertools.islice(targets, max(0, credit - sent)):
            sent += sock.connect_ex(target) != 0


def kernel_events(instance: Instance) -> None:
    instance.configure(denial_rate=10**9)
    run = instance.start().create("box")
    saved, cgroup = saved_of(instance, run), cgroup_of(instance, run)
    starts = itertools.count(0, EVENTS)

    def flood() -> None:
        (
            sender := Process(target=scan, args=(cgroup, saved["maps"]["zones"], next(starts)))
        ).start()
        sender.join()
        daemon.call(control.Sync(), control.Done)

    with closing(client.connect(instance.state, start=False)) as daemon:
        [rates] = turns(ROUNDS, lambda: EVENTS / milliseconds(flood) * 1000)
    bundle = Bundle(instance.kill("box").bundle, Trust.parse(instance.cli("trust").stdout))
    kinds = Counter(map(type, itertools.chain.from_iterable(bundle.batches())))
    assert bundle.result.exit_code == 0, bundle.result
    assert (kinds[r.Socket], kinds[r.Suppressed]) == (next(starts), 0), kinds
    row("Kernel events signed and on disk, none lost", "a second", rates, at_least=300_000)


def thousand(first: int) -> list[r.Record]:
    """No two alike, so that whatever groups them must stop growing by itself."""
    records: list[r.Record] = []
    for number in range(first, first + 1000, 4):
        url = f"https://m{number}.example.test/debian/pool/main/p/package_1.0_amd64.deb"
        fetch = {"method": "GET", "url": url, "status": 200, "sha256": f"{number:064x}"}
        records += [
            r.Exec(zone="workload", pid=number, path="/usr/bin/curl", command=f"curl {url}"),
            r.Http(zone="workload", verdict="allow", rule="allow[0]", route="direct", **fetch),
            denial(number),
            r.Exit(zone="workload", pid=number, exit_code=0),
        ]
    return records


def writing(host: Host) -> None:
    records, count = thousand(0), 200_000

    def rate(batches: list[list[r.Record]]) -> float:
        began, run = time.perf_counter(), host.begin()
        for _ in range(count // len(records)):
            for batch in batches:
                run.append(batch)
            run.flush()
        host.finish(run)
        return count / (time.perf_counter() - began)

    for how, size in (("100 at a time", 100), ("singly", 1)):
        batches = [records[at : at + size] for at in range(0, len(records), size)]
        [rates] = turns(ROUNDS, partial(rate, batches))
        row(f"Records signed and on disk, {how}", "a second", rates, at_least=500_000)


def long_run(host: Host, count: int) -> Path:
    run = host.begin()
    for first in range(0, count, 1000):
        run.append(thousand(first))
        if first % 10_000 == 0:
            host.store.checkpoint()
    host.finish(run)
    bundle = host.export(run)
    os.sync()
    return bundle


def measure(count: int, *args: object) -> tuple[float, float]:
    """Microseconds for each record, and peak MiB."""
    argv, began = [sys.executable, "-Sc", PEAK, MIRAGED, *map(str, args)], time.perf_counter()
    done = subprocess.run(argv, capture_output=True, check=True)
    return (time.perf_counter() - began) / count * 1e6, int(done.stdout.split()[-1]) / 1024


def reading(host: Host) -> None:
    bundles = {count: long_run(host, count) for count in (10 * MILLION, MILLION)}
    for command, *more in (["verify"], ["report", "-o", host.folder / "report.html"]):
        taken = {count: [] for count in bundles}
        for count in [MILLION, 10 * MILLION] * 2 + [MILLION]:
            flags = "--trust", host.trust_file, *more
            taken[count].append(measure(count, command, bundles[count], *flags))
        for column, unit in enumerate(["µs a record", "peak MiB"]):
            long, short = ([each[column] for each in taken[count]] for count in bundles)
            row(f"`{command}`, 10 million records", unit, long, "1 million", short, at_most=1.1)


def cosigning(instance: Instance, witnesses: list[WitnessProcess]) -> None:
    """From each record of a real run to the ledger's entry of the quorum that covers it."""
    instance.configure(witnesses={"servers": [witness.setting for witness in witnesses]})
    run = instance.start().run("for i in $(seq 150); do sleep 0.023; done")
    times, delays = [clock.seconds(record["time"]) for record in run.events], []
    sizes = {}  # Of the run, at each size of the ledger.
    for commit in state.commits(instance.state, state.Place().offset, 0):
        for position, _, entry, _ in commit.entries:
            sizes[position + 1] = entry.size or sizes.get(position, 0)
            if entry.quorum:
                covered = times[len(delays) : sizes[checkpoint_in(entry.note).size]]
                delays += [(clock.seconds(entry.time) - made) * 1000 for made in covered]
    assert len(delays) == len(times) > 300
    row("A record to its cosignatures, 3 witnesses", "ms", delays, at_most=1000)


def main() -> None:
    with workplace() as folder:
        with closing(Instance(folder / "flooded")) as instance:
            kernel_events(instance)
        writing(host := Host(folder))
        reading(host)
        with ExitStack() as stack:
            instance = Instance(folder / "witnessed")
            witnesses = [WitnessProcess(instance.path("w"), f"w{n}", instance.state) for n in "123"]
            for stop in (*(witness.kill for witness in witnesses), instance.close):
                stack.callback(stop)
            cosigning(instance, witnesses)


if __name__ == "__main__":
    main()
