"""Boils a run's records down to what the page shows, in bounded memory. Totals stay exact."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from miraged.evidence import records as r
from miraged.evidence.describe import subject
from miraged.report.policies import Policies
from miraged.report.timeline import Timeline

R = TypeVar("R", bound=r.Record)


@dataclass
class Flow:
    count: int = 0
    sent: int = 0
    received: int = 0

    def add(self, other: "Flow") -> None:
        self.count += other.count
        self.sent += other.sent
        self.received += other.received


_ONCE = Flow(1)


@dataclass(kw_only=True)
class Row(Flow, Generic[R]):
    first: R


class Table(Generic[R]):
    """Groups records by a key. Past `limit` keys, they are only counted."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.rows: dict[Hashable, Row[R]] = {}
        self.total = 0
        self.left_out = 0

    def add(self, key: Hashable, record: R, flow: Flow = _ONCE) -> None:
        self.total += 1
        if not (row := self.rows.get(key)):
            if len(self.rows) == self._limit:
                self.left_out += 1
                return
            row = self.rows[key] = Row(first=record)
        row.add(flow)


def destination(record: r.Http | r.Tunnel) -> str:
    if isinstance(record, r.Tunnel):
        return f"{record.kind}://{record.host}:{record.port}"
    return "/".join(record.url.split("/", 3)[:3])


class Summary:
    def __init__(self, first_policy: Callable[[], bytes]) -> None:
        self._first_policy = first_policy
        self.policies = Policies()
        self.timeline = Timeline()
        self.flows = {name: Flow() for name in ("workload", "proxy", "upstream", "cache")}
        self.denied: Counter[str] = Counter()  # By zone, with those that were only counted.
        self.suppressed = 0
        self.proofs: Counter[tuple[str, str, str]] = Counter()  # By zone, layer and outcome.
        self.proof_rows: Table[r.Proof] = Table(500)
        self.destinations: Table[r.Http | r.Tunnel] = Table(200)
        self.packages: Table[r.Http] = Table(5000)
        self.reasons: Table[r.Decision] = Table(200)
        self.denials: Table[r.Decision] = Table(500)
        self.commands: Table[r.Exec] = Table(300)
        self.moments: Table[r.Record] = Table(200)
        self.coverage: Table[r.Coverage] = Table(100)
        self.alerts: Table[r.Alert] = Table(200)
        self.critical: Table[r.Alert] = Table(200)  # Apart, so that no flood can crowd them out.
        self.stopped: set[str] = set()  # The critical rules that met a confirmed stop.
        self.due: set[str] = set()  # Those for which the policy of the moment asked for one.
        self._frozen = False

    def add(self, record: r.Record) -> None:
        if isinstance(record, r.Decision):
            self._decision(record)
            return
        lane, count = "", 1
        match record:
            case r.Exec(probe=False):
                lane = "processes"
                self.commands.add((record.zone, record.command or record.path), record)
            case r.Suppressed(layer="process"):
                lane, count = "processes", record.count
            case r.Suppressed():
                lane, count = "denied", record.count
                self.denied[record.zone] += count
                self.suppressed += count
            case r.Proof():
                lane = "proofs"
                self.proofs[record.zone, record.layer[:20], record.outcome] += 1
                self.proof_rows.add(record.seq, record)
            case r.Alert():
                lane = "alerts"
                table = self.critical if record.severity == "critical" else self.alerts
                table.add(key := (record.rule, record.culprit, record.severity), record)
                if key in self.critical.rows and not self.policies.only_records:
                    self.due.add(record.rule)
                self.moments.add(record.seq, record)
            case r.Coverage():
                self.coverage.add(record.seq, record)
            case r.Start():
                self.policies.enter(self._first_policy(), record.mode)
                self.moments.add(record.seq, record)
            case r.Reload():
                self.policies.reload(record)
                self.moments.add(record.seq, msgspec.structs.replace(record, policy=""))
            case r.State(probe=False) | r.End() | r.Gap() | r.Lost() | r.Command():
                self.moments.add(record.seq, record)
        self._follow_stops(record)
        self.timeline.add(lane, record.time, count)

    def _follow_stops(self, record: r.Record) -> None:
        match record:
            case r.Alert() if self._frozen:
                cause = record.rule
            case r.End() | r.State(state="frozen" | "stopped", probe=False):
                cause = record.cause
            case _:
                cause = ""
        if cause and any(row.first.rule == cause for row in self.critical.rows.values()):
            self.stopped.add(cause)
        if isinstance(record, r.State) and record.zone == "workload":
            self._frozen = record.state == "frozen"

    def _decision(self, record: r.Decision) -> None:
        if record.probe:
            return
        if isinstance(record, r.Http | r.Tunnel) and record.verdict != "deny":
            self._passed(record)
            if record.stage == "close":
                return
        if record.verdict != "allow":
            self.timeline.add("denied", record.time)
            self.denied[record.zone] += 1
            kind = record.zone, record.verdict, record.reason
            self.reasons.add((type(record), *kind), record)
            self.denials.add((subject(record), *kind), record)
        elif record.zone == "workload":
            self.timeline.add("allowed", record.time)

    def _passed(self, record: r.Http | r.Tunnel) -> None:
        """A package appears twice: as the workload's request, and as the proxy's fetch."""
        route = record.route if isinstance(record, r.Http) else "direct"
        hops: list[str] = [record.zone]
        # What lasts is counted as it opens, and its bytes as it closes.
        opened = record.stage != "close"
        flow = Flow(1) if record.stage == "open" else Flow(opened, record.sent, record.received)
        if record.zone == "proxy" or route not in ("proxy", "cache"):
            hops.append("upstream")
            self.destinations.add(destination(record), record, flow)
        elif route == "cache":
            hops.append("cache")
        for hop in hops:
            self.flows[hop].add(flow)
        if isinstance(record, r.Http) and record.sha256 and record.zone == "workload":
            self.packages.add((record.url, record.sha256), record)
