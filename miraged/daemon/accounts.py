"""A run's exact totals: what the kernel counted, beside what reached the log."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import cast

import msgspec

from miraged.evidence import records as r
from miraged.kernel.layout import KernelCounts

_PACKETS, _BYTES, _SUPPRESSED = "+packets", "+bytes", "+suppressed"  # No reason starts with +.

# Decisions that agree in these are counted together. Only what lasts has a stage.
_FIELDS = "zone", "verdict", "reason", "quiet", "probe"
_LIKENESS = dict.fromkeys((r.Socket, r.Packet, r.Dns), attrgetter(*_FIELDS))
_LIKENESS |= dict.fromkeys((r.Http, r.Tunnel), attrgetter(*_FIELDS, "stage"))


def _flatten(counts: KernelCounts) -> Counter[str]:
    totals = {_PACKETS: counts.allowed_packets, _BYTES: counts.allowed_bytes}
    return Counter({**totals, _SUPPRESSED: counts.denials.suppressed, **counts.denied})


class Spans(msgspec.Struct):
    """The kernel's counts while each zone served this run. A group's proxy has an earlier life,
    and a restart begins new counters, so each span holds the counts that it opened at."""

    closed: dict[r.Zone, dict[str, int]] = {}
    opened: dict[int, tuple[r.Zone, dict[str, int]]] = {}

    def open(self, zone_id: int, kind: r.Zone, now: KernelCounts) -> None:
        self.opened[zone_id] = kind, _flatten(now)

    def close(self, zone_id: int, now: KernelCounts) -> None:
        if zone_id in self.opened:
            kind, before = self.opened.pop(zone_id)
            self.closed[kind] = Counter(self.closed.get(kind)) + (_flatten(now) - Counter(before))


class Totals:
    """For the whole daemon, since it started."""

    def __init__(self) -> None:
        self.decisions: Counter[tuple[str, ...]] = Counter()
        self.suppressed: Counter[str] = Counter()
        self.lost = 0


class Logged:
    """What the log holds. A later daemon rebuilds this by reading the log again."""

    def __init__(self, *, passive: bool = False) -> None:
        self._passive = passive  # What the kernel counts for the workload, it lets through.
        self.requests: Counter[r.Verdict] = Counter()
        self.kernel: dict[r.Zone, r.Counts] = {"workload": r.Counts(), "proxy": r.Counts()}
        self.alerts: set[str] = set()
        self._unasked: Counter[r.Verdict] = Counter()  # Not the agent's: probes and second hops.

    def add(self, records: Iterable[r.Record], totals: Totals) -> list[r.Decision]:
        """Returns what the agent or its proxy was refused, or would have been, unless quietly."""
        refused: list[r.Decision] = []
        for kind, stretch in groupby(records, type):
            if kind in _LIKENESS:
                for _, alike in groupby(stretch, _LIKENESS[kind]):
                    refused += self._decisions(cast("list[r.Decision]", list(alike)), totals)
            else:
                for record in stretch:
                    self._other(record, totals)
        return refused

    def _decisions(self, alike: list[r.Decision], totals: Totals) -> list[r.Decision]:
        record, count = alike[0], len(alike)
        if getattr(record, "stage", "") == "close":
            return []
        kind, zone, verdict = str(record.__struct_config__.tag), record.zone, record.verdict
        if kind in ("socket", "packet"):
            self.kernel[zone].reported += count * (verdict != "allow")
        else:
            self.requests[verdict] += count
        if not record.probe:
            totals.decisions[kind, zone, verdict, record.reason] += count
        if record.probe or (zone == "proxy" and verdict == "allow"):
            self._unasked[verdict] += count
        return [] if verdict == "allow" or record.quiet or record.probe else alike

    def _other(self, record: r.Record, totals: Totals) -> None:
        if isinstance(record, r.Suppressed):
            totals.suppressed[record.layer] += record.count
            self.requests["deny"] += record.count * (record.layer == "gate")
            self.kernel[record.zone].suppressed += record.count * (record.layer == "kernel")
        elif isinstance(record, r.Lost):
            totals.lost += record.count
            self.kernel[record.zone].lost += record.count
        elif isinstance(record, r.Alert) and record.severity != "notice":
            self.alerts.add(record.id)

    @property
    def allowed(self) -> int:
        return self.requests["allow"] - self._unasked["allow"]

    @property
    def denied(self) -> int:
        kernel = sum(c.reported + c.suppressed + c.lost for c in self.kernel.values())
        return (0 if self._passive else kernel) + self.requests["deny"] - self._unasked["deny"]

    def totals(self, spans: Spans) -> dict[r.Zone, r.Counts]:
        return {
            kind: msgspec.structs.replace(
                self.kernel[kind],
                allowed_packets=counted.get(_PACKETS, 0),
                allowed_bytes=counted.get(_BYTES, 0),
                denied={name: n for name, n in counted.items() if not name.startswith("+")},
            )
            for kind, counted in spans.closed.items()
        }

    def missing(self, spans: Spans, newer: int) -> list[r.Record]:
        """The denials that the kernel counted and that a daemon died before recording.

        `newer` of the workload's records came from the next daemon's programs, and are in no span.
        """
        records: list[r.Record] = []
        for kind, total in self.totals(spans).items():
            suppressed = max(0, spans.closed[kind].get(_SUPPRESSED, 0) - total.suppressed)
            known = total.reported + total.suppressed + suppressed + total.lost
            known -= newer * (kind == "workload")
            if suppressed:
                records.append(r.Suppressed(zone=kind, layer="kernel", count=suppressed))
            if (lost := sum(total.denied.values()) - known) > 0:
                records.append(r.Lost(zone=kind, count=lost))
        return records
