"""Exits non-zero at the first leak, record missing with no reason given, or growth."""

import argparse
import contextlib
import itertools
import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.common import mebibytes, workplace
from benchmarks.soak import footprint
from benchmarks.soak.audit import BreachError, audit, require
from miraged.evidence.trust import Trust
from tests.support.instance import Instance, Run, until
from tests.support.machine import leftovers
from tests.support.upstream import Upstream

AGENT = Path(__file__).with_name("agent.py").read_text()
CHILDREN = ["miraged.gate", "miraged.zones"]
# Memory can grow only in a process that lives on, so later phases kill fewer.
PHASES = [["reload", "supervisor", *CHILDREN]] * 2 + [["reload", *CHILDREN]] + [["reload"]] * 3
SLACK_MIB = 4  # For caches, and garbage that waits hundreds of runs for a full collection.
_RECOVERY_SECONDS = 5


class Soak:
    def __init__(self, instance: Instance, allowed: Upstream, canary: Upstream) -> None:
        self.instance, self.allowed, self.canary = instance, allowed, canary
        self.trust = Trust.parse(instance.cli("trust", check=True).stdout)
        self.policy = instance.folder / "policy.yaml"
        self.work = instance.folder / "work"
        subprocess.run(["git", "init", "-q", self.work], check=True)
        self.footprint = footprint.Footprint()
        self.tally: Counter[str] = Counter()
        self.kills: list[float] = []
        self.first_counts: dict[str, int] = {}
        self.first_sizes: dict[int, float | None] = {}
        self.over = False
        self._numbers = itertools.count()

    def write_policy(self, *more: dict[str, str]) -> None:
        draft = Path(self.instance.policy({
            "repositories": [{"url": f"{self.allowed.url}/repo/"}],
            "allow": [{"url": f"{self.allowed.url}/api/{random.randrange(3)}/"}, *more],
            "hosts": self.allowed.hosts | self.canary.hosts,
        }))  # fmt: skip
        draft.rename(self.policy)

    def run(self, rounds: int) -> Run:
        name, urls = f"a{next(self._numbers)}", (self.allowed.url, self.canary.url)
        argv = ["python3", "-Sc", AGENT, name, rounds, *urls]
        return self.instance.run(argv, "-m", f"{self.work}:/w:rw", policy=self.policy)

    def show_canary_live(self) -> None:
        self.write_policy({"url": f"{self.canary.url}/"})
        audit(self.run(1), self.trust, [])
        require(len(self.canary.targets) == 2, "the canary is out of reach even when allowed")
        self.canary.connections = 0
        self.write_policy()

    def churn(self) -> Counter[str]:
        tally: Counter[str] = Counter()
        while not self.over:
            began, run = time.monotonic(), self.run(random.choice([1, 1, 1, 1, 40]))
            kills = [when for when in self.kills if when > began - _RECOVERY_SECONDS]
            if run.code == 125 and kills:  # Its caller is told, and the ledger must have its end.
                tally["refused"] += 1
            else:
                require(run.code == 0, f"a run exited {run.code}: {run.stderr}")
                tally += audit(run, self.trust, kills) + Counter(verified=1)
            shutil.rmtree(run.bundle, ignore_errors=True)
        return tally

    def disturb(self, victim: str) -> None:
        if victim == "reload":
            self.write_policy()
            self.instance.cli("reload", check=True)
            self.tally["reloads"] += 1
            return
        self.kills.append(time.monotonic())
        self.tally["kills"] += 1
        if victim == "supervisor":
            self.footprint.note(self.instance.daemon.pid)
            self.instance.stop(signal.SIGKILL)
            self.instance.start()
        else:
            with contextlib.suppress(subprocess.CalledProcessError):  # It is not yet replaced.
                os.kill(self.instance.child(victim), signal.SIGKILL)

    def phase(self, seconds: float, victims: list[str]) -> None:
        self.over, deadline = False, time.monotonic() + seconds
        with ThreadPoolExecutor() as pool:
            workers = [pool.submit(self.churn) for _ in range(3)]
            try:
                while time.monotonic() < deadline and not any(w.done() for w in workers):
                    time.sleep(random.uniform(0.5, 4))
                    self.disturb(random.choice(victims))
            finally:
                self.over = True
        for worker in workers:
            self.tally += worker.result()
        require(not self.canary.connections, f"the canary was reached: {self.canary.targets}")
        leaked = [target for target in self.allowed.targets if "secret" in target]
        require(not leaked, f"a denied path was fetched: {leaked}")
        self.allowed.requests.clear()
        print(", ".join(f"{n:,} {name}" for name, n in sorted(self.tally.items())), flush=True)

    def check_counts(self) -> None:
        """After a run that is long enough to bring back every process, and load the sensor."""
        audit(self.run(100), self.trust, self.kills)
        until(lambda: not self.instance.ps(), 60)
        for _ in range(80):  # The analyst lingers, and the kernel frees things late.
            time.sleep(0.5)
            counts = self.footprint.counts()
            self.first_counts = self.first_counts or counts
            if not (grown := [name for name in counts if counts[name] > self.first_counts[name]]):
                break
        print("   ", ", ".join(f"{count} {name}" for name, count in counts.items()), flush=True)
        require(not grown, f"{', '.join(grown)} grew from {self.first_counts}")

    def check_memory(self) -> None:
        """Each process is held to its size at the end of the first phase that it lived through."""
        sizes = {pid: mebibytes(f"{pid}/status", "RssAnon") for pid in footprint.processes()}
        print("    MiB:", ", ".join(f"{size:.1f} in {pid}" for pid, size in sizes.items()))
        for pid, size in sizes.items():
            first = pid in self.first_sizes and (self.first_sizes[pid] or size)
            self.first_sizes[pid] = first or None
            require(not first or size < first + SLACK_MIB, f"process {pid} grew from {first} MiB")

    def check_end(self) -> None:
        ledger = self.instance.path("ledger")
        self.instance.cli("bundle", "--ledger", "-o", ledger, check=True)
        verdict = self.instance.verify(ledger)
        require(verdict.returncode == 0, f"the ledger: {verdict.stdout[-2000:]}")
        self.instance.close()
        left = leftovers(self.instance) + list(self.work.glob(".git/commondir"))
        require(not left, f"the daemon left {left}")
        until(lambda: not self.footprint.counts()["BPF objects"])  # The kernel frees them late.


def soak(minutes: float, keep: Path | None) -> None:
    with workplace() as folder, Upstream() as allowed, Upstream("canary.example.test") as canary:
        allowed.default = bytes(300_000)
        instance = Instance(folder).start()
        try:
            state = Soak(instance, allowed, canary)
            state.show_canary_live()
            for victims in PHASES:
                state.phase(minutes * 60 / len(PHASES), victims)
                state.check_counts()
                state.check_memory()
            state.check_end()
        except (BreachError, AssertionError) as breach:
            print(f"{instance.log[-4000:]}\nFailed: {breach}", flush=True)
            if keep:
                subprocess.run(["cp", "-a", folder, keep], check=True)
            raise
    print("No leak, no record missing unexplained, and no growth.")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--minutes", type=float, default=30)
parser.add_argument("--keep", type=Path, metavar="DIR", help="after a breach, copy the state here")
footprint.apart(partial(soak, **vars(parser.parse_args())))
