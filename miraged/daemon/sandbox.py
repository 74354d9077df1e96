"""One sandbox: its workload zone, its log, and those who watch it."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from miraged import control
from miraged.containers.container import Container, SavedContainer
from miraged.daemon.accounts import Logged, Spans, Totals
from miraged.detect.information import Account
from miraged.errors import MiragedError
from miraged.evidence import records as r
from miraged.evidence.describe import subject
from miraged.evidence.runlog import RunLog
from miraged.gate.messages import Authority, Report, Spent
from miraged.kernel.enforcer import Enforced
from miraged.policy import model
from miraged.text import text
from miraged.wire_async import AsyncChannel
from miraged.zones.messages import Program
from miraged.zones.zone import SavedZone, Zone

# Freezes that end by themselves, when the evidence can be kept again. Any other takes over.
HOLDS = DISK_FULL, NO_QUORUM = "disk.full", "witness.no_quorum"

_WATCHER_BACKLOG = 1 << 20


class Saved(msgspec.Struct, kw_only=True):
    """What a later daemon needs to take a sandbox over."""

    version: int = 1
    run: str = ""
    request: control.Create
    authority: Authority
    owner: tuple[int, int] | None  # The pid and start time of the `run` that it ends with.
    zone: SavedZone | None = None
    container: SavedContainer | None = None  # In its place, if miraged did not build it.
    spans: Spans = msgspec.field(default_factory=Spans)
    maps: dict[str, int] = {}  # The ids of the maps that hold the open spans' counts.
    spent: dict[str, int] = {}
    information: dict[str, Account] = {}
    file_digest: str = ""  # Of the policy's file, when it was last read.
    reloaded: bool = False
    frozen_by: str = ""
    admitted: bool = False  # Until then a start may yet be refused, so it is not adopted.


def _noteworthy(record: r.Record) -> bool:
    if isinstance(record, r.Alert):
        return record.severity != "notice"
    return isinstance(record, r.State | r.Gap | r.Reload)


class Sandbox:
    def __init__(self, number: int, saved: Saved, state_dir: Path) -> None:
        self.number = number
        self.saved = saved
        self.name = saved.request.name
        self.policy = model.decode(saved.request.policy)
        mode = saved.container.mode if saved.container else ""
        self.attached = bool(mode)
        self.observed = mode == "observe"
        self.passive = mode in ("audit", "observe")  # Only an operator ever stops it.
        self.logged = Logged(passive=self.passive)
        self.totals = Totals()
        self.on_refused: Callable[[Sandbox, list[r.Decision]], None] = lambda *_: None
        self.last_refused: r.Decision | None = None
        self.limits: dict[str, str] = {}
        self.watchers: set[AsyncChannel] = set()
        self.secrets: dict[str, bytes] = {}
        self.env: dict[bytes, bytes] = {}
        self.listeners: list[socket.socket] = []
        self.held = contextlib.ExitStack()
        self.ready = False
        self.free_at_start = 0  # On the state folder's disk; unknown after an adoption.
        self.proving = False
        self.probed: list[r.Record] = []  # The decisions that proofs caused, until collected.
        self.proofs: list[r.Proof] = []
        self.unsaved = False
        self.awaits_command = False
        self.ending: asyncio.Task[control.Ended] | None = None
        self.frozen_by = ""
        self.log: RunLog | None = None
        self.zone: Zone | Container
        self._early: list[r.Record] = []
        self._folder = state_dir / "sandboxes"
        self._changing = asyncio.Lock()

    @property
    def built(self) -> Zone:
        if not isinstance(self.zone, Zone):
            raise MiragedError(f"miraged did not build {self.name}: use its own engine for this")
        return self.zone

    def refuse_if_observed(self) -> None:
        if self.observed:
            raise MiragedError(f"{self.name} is only observed; `observe` in the settings names it")

    def dies_of(self, cause: str) -> bool:
        """Whether this end takes its processes with it."""
        if self.passive:
            return cause == "killed"
        return not self.attached or cause not in ("detached", "failed_start", "container_gone")

    def open_log(self, log: RunLog) -> None:
        self.log, self.saved.run = log, log.id
        self.record(self._early)

    def record(self, records: Sequence[r.Record], *, from_gate: bool = False) -> None:
        if not self.log:
            self._early += records
            return
        if self.proving:
            for record in records:
                if isinstance(record, r.Decision | r.Exec | r.Exit | r.State):
                    record.probe = True
            self.probed += (record for record in records if isinstance(record, r.Decision))
        refused = self.logged.add(records, self.totals)
        self.log.append(records)
        with contextlib.suppress(OSError):  # The next checkpoint meets it too, and acts.
            self.log.flush()
        # Decisions come by the thousand, and the gate reports nothing else.
        only_decisions = from_gate or len(refused) == len(records)
        news = refused if only_decisions else [*refused, *filter(_noteworthy, records)]
        for watcher in self.watchers:
            for record in news:
                if watcher.backlog < _WATCHER_BACKLOG:
                    watcher.send(control.Notice(record))  # type: ignore[arg-type]
        if refused:
            self.last_refused = refused[-1]
            self.on_refused(self, refused)

    def watch(self, watcher: AsyncChannel) -> None:
        self.watchers.add(watcher)
        if self.frozen_by:
            watcher.send(
                control.Notice(r.State(zone="workload", state="frozen", cause=self.frozen_by))
            )

    def hear(self, message: Report | Spent) -> None:
        if isinstance(message, Report):
            for record in message.records:
                if isinstance(record, r.Request) and record.source_port:
                    udp = isinstance(record, r.Dns) and record.transport == "udp"
                    protocol = socket.IPPROTO_UDP if udp else socket.IPPROTO_TCP
                    port = record.source_port & 0xFFFF
                    record.pid, record.command = self.zone.enforced.dialer(protocol, port)
            self.record(message.records, from_gate=True)
        else:
            self.saved.spent |= message.spent
            self.saved.information |= message.information
            self.unsaved = True

    def open_span(self, enforced: Enforced) -> None:
        self.saved.spans.open(enforced.id, enforced.kind, enforced.settled)

    def close_span(self, enforced: Enforced) -> None:
        self.saved.spans.close(enforced.id, enforced.settled)
        self.unsaved = True

    def save(self) -> None:
        """Not synced: it matters only while the zone lives, and no zone outlives the kernel."""
        self._folder.mkdir(0o700, exist_ok=True)
        draft = self._folder / f"{self.saved.run}.new"
        draft.write_bytes(msgspec.json.encode(self.saved))
        draft.rename(draft.with_suffix(".json"))
        self.unsaved = False

    def forget(self) -> None:
        for suffix in ("new", "json"):
            (self._folder / f"{self.saved.run}.{suffix}").unlink(missing_ok=True)

    def execute(self, program: Program, caller: int) -> None:
        zone = self.built
        if self.frozen_by:
            raise MiragedError(f"{self.name} is frozen ({self.frozen_by}); thaw it first")
        if not program.argv:
            raise MiragedError("there is no command to run")
        request = self.saved.request
        program.env = self.env | program.env
        program.user = program.user or request.root.user
        program.workdir = os.path.join(request.workdir, program.workdir)
        if self.awaits_command:  # The start record names it.
            self.awaits_command = False
        else:
            self.record([r.Command(command=list(map(text, program.argv)), user=program.user)])
        zone.enter(program, caller)

    async def freeze(self, cause: str) -> None:
        if cause == "operator" or not self.passive:
            await self._change(cause, frozen=True)

    async def thaw(self, cause: str) -> None:
        await self._change(cause, frozen=False)

    def notice_thaw(self) -> None:
        if not self._changing.locked():
            self._notice_thaw()

    def _notice_thaw(self) -> None:
        """A container's engine writes to the same freezer."""
        if self.attached and self.frozen_by and not self.ending and not self.zone.cgroup.frozen:
            self.frozen_by = self.saved.frozen_by = ""
            self.unsaved = True
            self.record([r.State(zone="workload", state="running", cause="its engine")])

    async def _change(self, cause: str, *, frozen: bool) -> None:
        async with self._changing:
            self._notice_thaw()
            held = self.frozen_by in HOLDS
            if frozen:
                due = not self.frozen_by or (held and cause not in HOLDS)
            else:
                due = held or (bool(self.frozen_by) and cause == "operator")
            if self.ending or not due:
                return
            self.frozen_by = self.saved.frozen_by = cause if frozen else ""
            self.unsaved = True
            await self.zone.cgroup.freeze(frozen)
            state = r.State(zone="workload", state="frozen" if frozen else "running", cause=cause)
            self.record([state])

    def status(self) -> control.Status:
        assert self.log
        start = self.log.start
        return control.Status(
            name=self.name,
            state="frozen" if self.frozen_by else "running",
            run=self.saved.run,
            started=start.time,
            command=start.command,
            labels=start.labels,
            allowed=self.logged.allowed,
            denied=self.logged.denied,
            last_denial=subject(self.last_refused) if self.last_refused else "",
            **self.zone.cgroup.usage()._asdict(),
        )
