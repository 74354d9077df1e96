"""Follows one run through the ledger, holds its log to each head, and notes what it says."""

from collections import Counter, deque
from hashlib import sha256
from operator import attrgetter
from typing import NamedTuple

import msgspec

from miraged.evidence import clock
from miraged.evidence import records as r
from miraged.evidence.decoding import Unknown, decode_records, kind_of
from miraged.evidence.describe import counted
from miraged.evidence.entries import Entry
from miraged.evidence.merkle import Frontier
from miraged.evidence.note import EvidenceError, b64

MAX_NAMED = 20
MAX_TEXT = 200
MAX_WAITING = 4096

_ROUTINE = {r.Exec, r.Exit, r.Suppressed, r.State, r.Command}
_DECISIONS = {r.Socket, r.Packet, r.Dns, r.Http, r.Tunnel}
_BEAR_ON_THE_VERDICT = {"start", "end", "alert", "proof", "gap", "lost", "reload"}
_BAD_NEWS = [
    ("start", "mode", "audit"),
    ("reload", "mode", "audit"),
    ("alert", "severity", "critical"),
    ("proof", "outcome", "failed"),
]
_seq, _time = attrgetter("seq"), attrgetter("time")


class Run(msgspec.Struct):
    """What verification learned of a run."""

    id: str
    name: str
    started: str
    records: int = 0
    ended: str = ""
    pruned: str = ""  # When the host said that it had deleted the log.
    pruned_for: str = ""
    reloads: int = 0
    witnessed_records: int = 0
    first_witnessed: str = ""
    last_witnessed: str = ""
    # The furthest that a time in the log lies from that of the quorum that first covered it.
    seconds_before_witness: float = 0
    seconds_after_witness: float = 0
    start: r.Start | None = None
    end: r.End | None = None
    proofs: dict[str, int] = {}
    unknown_types: dict[str, int] = {}
    unclean: list[str] = []
    incomplete: list[str] = []


class _Unwitnessed(NamedTuple):
    position: int
    size: int
    earliest: float
    latest: float


def _name(reasons: list[str], reason: str) -> None:
    if reason not in reasons and len(reasons) <= MAX_NAMED:
        reasons.append(reason[:MAX_TEXT] if len(reasons) < MAX_NAMED else "and more")


class RunCheck:
    def __init__(self, run: str, start: Entry, witnesses: bool) -> None:
        self.run = Run(run, start.name[:MAX_TEXT], start.time)
        self.length = 0
        self.policy_digest = ""
        self._in_force = ""  # The digest of the policy, after any reloads.
        self._declared: tuple[object, object] | None = None
        self._tree = Frontier()
        self._times: list[str] = []
        self._waiting: deque[_Unwitnessed] = deque(maxlen=None if witnesses else 0)
        self._proofs: Counter[str] = Counter()
        self._lost = 0

    @property
    def waiting(self) -> bool:
        return bool(self._waiting)

    def policy(self, content: bytes) -> None:
        self.policy_digest = self._in_force = sha256(content).hexdigest()

    def feed(self, block: bytes) -> list[r.Record]:
        """Takes whole lines. Nothing vouches for them until `head`, and a checkpoint after it."""
        lines, first = block.split(b"\n")[:-1], self._tree.size
        if first < self.run.records:
            # Or the heads that came bare would bind nothing, and a later one could replace them.
            raise EvidenceError(f"the first records of run {self.run.id} were withheld")
        records = decode_records(block)
        if list(map(_seq, records)) != list(range(first, first + len(lines))):
            wrong = next(seq for seq, record in enumerate(records, first) if record.seq != seq)
            raise EvidenceError(f"record {wrong} is missing or out of place")
        if not first and kind_of(records[0]) != "start":
            raise EvidenceError("the log does not begin with a start record")
        for record in records:
            if (kind := type(record)) in _DECISIONS:
                if record.verdict == "would_deny":  # type: ignore[attr-defined]
                    self._let_through()
            elif kind not in _ROUTINE:
                self._judge(record)
        times = [*self._times, *set(map(_time, records))]
        if not clock.well_formed(times):
            raise EvidenceError(f"a record from {first} on bears what is not a time in UTC")
        self._times = [min(times), max(times)]
        self._tree.extend(lines)
        self.length += len(block)
        return records

    def head(self, entry: Entry, position: int, with_records: bool) -> None:
        run = self.run
        if entry.type == "pruned" and run.ended:
            if not run.pruned:  # It is said again if the host crashed as it said so.
                run.pruned, run.pruned_for = entry.time, entry.cause[:MAX_TEXT]
                self._wait(entry, position)
            return
        if entry.type == "pruned":
            raise EvidenceError(f"ledger entry {position} prunes run {run.id}, which has no end")
        if run.ended or entry.size <= run.records or (entry.type == "start" and entry.size != 1):
            raise EvidenceError(f"ledger entry {position} rewrites the history of run {run.id}")
        if with_records:
            self._match(entry)
        run.records = entry.size
        run.ended = entry.time if entry.type == "end" else ""
        self._wait(entry, position)

    def _wait(self, entry: Entry, position: int) -> None:
        times = list(map(clock.seconds, [entry.time, *self._times]))
        if len(self._waiting) == MAX_WAITING:  # In a long outage, the newest wait as one.
            times += self._waiting.pop()[2:]
        self._waiting.append(_Unwitnessed(position, self.run.records, min(times), max(times)))
        self._times = []

    def _match(self, entry: Entry) -> None:
        run, tree = self.run, self._tree
        if (tree.size, self.length, b64(tree.root())) != (entry.size, entry.length, entry.root):
            last = entry.size - 1
            span = f"record {last}" if run.records == last else f"records {run.records} to {last}"
            raise EvidenceError(f"the log differs from what was signed, in {span}")
        if self._declared != (run.name, self.policy_digest):
            raise EvidenceError("the policy or the name is not the one in the start record")
        if run.end and (entry.type, entry.size) != ("end", run.end.seq + 1):
            raise EvidenceError("the log goes on after its end record")

    def witnessed(self, size: int, time: int) -> None:
        """A quorum had seen the ledger's first `size` entries by then."""
        run = self.run
        while self._waiting and self._waiting[0].position < size:
            head = self._waiting.popleft()
            run.witnessed_records, run.last_witnessed = head.size, clock.stamp(time)
            run.first_witnessed = run.first_witnessed or run.last_witnessed
            # A witness's time is rounded down to the second.
            before, after = round(time + 1 - head.earliest, 3), round(head.latest - time - 1, 3)
            run.seconds_before_witness = max(run.seconds_before_witness, before)
            run.seconds_after_witness = max(run.seconds_after_witness, after)

    def conclude(self, with_records: bool) -> Run:
        run = self.run
        run.proofs = dict(self._proofs)
        if self._tree.size > run.records:
            raise EvidenceError(f"nothing was signed for the records from {run.records} on")
        if with_records and not self.length:
            how = "were pruned" if run.pruned else "were not supplied"
            _name(run.incomplete, f"its records {how}")
        elif not run.ended or (with_records and not run.end):
            _name(run.incomplete, "the run has no end: it is still going, or was cut short")
        counted_lost = sum(counts.lost for counts in run.end.counts.values()) if run.end else 0
        if lost := max(self._lost, counted_lost):
            _name(run.incomplete, f"{counted(lost, 'event')} lost")
        return run

    def _let_through(self) -> None:
        _name(self.run.unclean, "something that the policy denies was let through")

    def _judge(self, record: r.Record) -> None:
        run = self.run
        if (record.seq and kind_of(record) == "start") or (run.end and kind_of(record) == "end"):
            raise EvidenceError(f"record {record.seq} is a second start or end")
        match record:
            case r.Start():
                run.start, self._declared = record, (record.name[:MAX_TEXT], record.policy_digest)
                if record.mode != "enforce":
                    _name(run.unclean, "audit mode: the policy was recorded, not enforced")
                if record.version > r.FORMAT_VERSION:
                    _name(run.incomplete, f"its records (version {record.version}) need an upgrade")
            case r.End():
                run.end = record
                self._judge_end(record)
            case r.Reload():
                self._judge_reload(record)
            case r.Alert(severity="critical"):
                _name(run.unclean, f"critical alert: {record.rule}")
            case r.Proof():
                self._proofs[record.outcome] += 1
                if record.outcome == "failed":
                    _name(run.unclean, f"failed proof: {record.name}")
                elif record.outcome == "not_live" and record.required:
                    _name(run.incomplete, f"a required proof was not live: {record.name}")
            case r.Gap():
                _name(run.incomplete, f"a gap: the {record.process} was down since {record.since}")
            case r.Lost():
                self._lost += max(record.count, 0)
            case Unknown():
                kind = record.kind[:40] if len(run.unknown_types) < MAX_NAMED else "other"
                run.unknown_types[kind] = run.unknown_types.get(kind, 0) + 1
                self._judge_unknown(record.kind, record.fields)

    def _judge_unknown(self, kind: str, fields: dict[str, object]) -> None:
        """What can be read of it still counts."""
        if kind in _BEAR_ON_THE_VERDICT:
            _name(self.run.incomplete, f"a record of type {kind} could not be read")
        if kind == "start":
            self._declared = str(fields.get("name"))[:MAX_TEXT], fields.get("policy_digest")
        for bad_kind, field, value in _BAD_NEWS:
            if kind == bad_kind and fields.get(field) == value:
                _name(self.run.unclean, f"a record of type {kind} has the {field} {value}")
        if fields.get("verdict") == "would_deny":
            self._let_through()

    def _judge_reload(self, reload: r.Reload) -> None:
        run = self.run
        run.reloads += 1
        if reload.mode != "enforce":
            _name(run.unclean, "audit mode: a reload stopped the policy from being enforced")
        digest = sha256(reload.policy.encode()).hexdigest()
        if (reload.old_digest, reload.new_digest) != (self._in_force, digest):
            _name(run.unclean, "a policy was in force that is not on record")
        self._in_force = reload.new_digest

    def _judge_end(self, end: r.End) -> None:
        run = self.run
        if end.cause == "lost":
            _name(run.incomplete, "miraged lost track of the sandbox before it ended")
        if run.start and end.policy_digest != run.start.policy_digest:
            _name(run.unclean, "the policy at the end is not the one at the start")
        if run.start and end.bpf_digest != run.start.bpf_digest:
            _name(run.unclean, "the kernel programs at the end are not those at the start")
