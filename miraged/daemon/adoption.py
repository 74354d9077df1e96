"""Takes over what an earlier daemon left: its sandboxes, their logs, and its maps' counts."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
import structlog

from miraged.daemon import admission, attaching, starting
from miraged.daemon.accounts import Totals
from miraged.daemon.host import Host
from miraged.daemon.sandbox import Sandbox, Saved
from miraged.daemon.supervisor import Supervisor
from miraged.errors import MiragedError, describe
from miraged.evidence import decoding, files
from miraged.evidence.entries import EVENTS
from miraged.evidence.records import End, Gap
from miraged.evidence.runlog import RunLog
from miraged.evidence.state import run_folder
from miraged.kernel import layout
from miraged.kernel.libbpf import Map, Ring
from miraged.kernel.linux import boot_id

log = structlog.get_logger()


async def adopt(supervisor: Supervisor) -> None:
    host, store = supervisor.host, supervisor.host.recorder.store
    unfinished = store.unfinished()
    adopted: list[Sandbox] = []
    with _OldMaps() as old:
        for saved in _saved_sandboxes(host.state_dir):
            sandbox = supervisor.enrol(saved)
            try:
                _resume_log(sandbox, store.resume(saved.run), host.state_dir)
                unfinished.remove(saved.run)
            except MiragedError as error:
                log.error("cannot continue a run's log", run=saved.run, error=str(error))
                sandbox.forget()
            place = saved.container.boot if saved.container else saved.zone and saved.zone.claim
            if place and boot_id() in place:
                old.hold(sandbox)
            if sandbox.log and saved.admitted and await _take_zone(supervisor, sandbox):
                adopted.append(sandbox)
        await host.sweep()
        old.settle()
    for sandbox in list(supervisor.sandboxes.values()):
        sandbox.saved.spans.opened.clear()
        newer = sandbox.zone.enforced.denials.read if hasattr(sandbox, "zone") else 0
        sandbox.record(sandbox.logged.missing(sandbox.saved.spans, newer))
        if sandbox in adopted:
            await _serve(supervisor, sandbox)
        else:
            await supervisor.end(sandbox, "lost")
    for run in unfinished:
        await _close_orphan(host, run)


async def _take_zone(supervisor: Supervisor, sandbox: Sandbox) -> bool:
    host, saved = supervisor.host, sandbox.saved.zone
    try:
        if sandbox.attached:
            await attaching.take(supervisor, sandbox)
        elif saved and (claim := host.inherited.pop(saved.claim, None)):
            sandbox.zone = zone = host.new_zone("workload", sandbox.record, claim)
            await zone.adopt(saved, starting.workload_rules(sandbox.policy))
        else:
            return False
    except (MiragedError, OSError) as error:
        log.error("cannot adopt a sandbox", sandbox=sandbox.name, error=describe(error))
        return False
    return True


async def _serve(supervisor: Supervisor, sandbox: Sandbox) -> None:
    sandbox.open_span(sandbox.zone.enforced)
    if sandbox.zone.cgroup.frozen:
        sandbox.frozen_by = sandbox.saved.frozen_by or "frozen before the daemon restarted"
    try:
        sandbox.secrets = admission.read_secrets(sandbox.policy)
        await supervisor.serve(sandbox)
        supervisor.admit(sandbox)
    except (MiragedError, OSError) as error:
        log.error("cannot serve a sandbox", sandbox=sandbox.name, error=describe(error))
        await supervisor.end(
            sandbox, "caller_gone" if isinstance(error, ProcessLookupError) else "lost"
        )
    else:
        log.info("adopted", sandbox=sandbox.name, run=sandbox.saved.run)


async def _close_orphan(host: Host, run_id: str) -> None:
    """A run of which only the log is left."""
    try:
        run = host.recorder.store.resume(run_id)
    except MiragedError as error:
        log.error("cannot continue a run's log", run=run_id, error=str(error))
        return
    end = End(
        cause="lost",
        exit_code=None,
        policy_digest=run.start.policy_digest,
        bpf_digest=run.start.bpf_digest,
        counts={},
        requests={},
    )
    await host.recorder.finish(run, end)


def _saved_sandboxes(state_dir: Path) -> Iterator[Saved]:
    for path in sorted(state_dir.glob("sandboxes/*")):
        try:
            saved = msgspec.json.decode(path.read_bytes(), type=Saved)
        except msgspec.DecodeError as error:  # It is never synced, so a power cut may tear it.
            log.warning("cannot read a saved sandbox", path=str(path), error=str(error))
            saved = None
        if saved and path.suffix == ".json":
            yield saved
        else:
            path.unlink()


def _resume_log(sandbox: Sandbox, run: RunLog, state_dir: Path) -> None:
    last = run.start.time
    with (run_folder(state_dir, run.id) / EVENTS).open("rb") as file:
        for block in files.read_blocks(file, run.size_bytes):
            records = decoding.decode_records(block)
            sandbox.logged.add(records, Totals())
            last = records[-1].time
    sandbox.open_log(run)
    sandbox.record([Gap(process="supervisor", since=last)])


class _OldMaps(contextlib.ExitStack):
    """They last only while a program that uses them is attached, so open them before anything
    is replaced or removed, and read them after."""

    def __init__(self) -> None:
        super().__init__()
        self._maps: dict[int, Map] = {}
        self._spans: list[tuple[Sandbox, int, Map, Map]] = []

    def hold(self, sandbox: Sandbox) -> None:
        with contextlib.suppress(FileNotFoundError):
            counts, ring = (self._open(sandbox.saved.maps[name]) for name in ("counts", "ring"))
            if counts.value_size == layout.COUNTS.size:
                self._spans += [
                    (sandbox, zone, counts, ring) for zone in sandbox.saved.spans.opened
                ]

    def settle(self) -> None:
        """Records each event still in a ring, and closes each span at its final counts."""
        for ring in {ring for *_, ring in self._spans}:
            with contextlib.closing(Ring(ring.fd, self._deliver)) as reader:
                reader.drain()
        for sandbox, zone, counts, _ in self._spans:
            with contextlib.suppress(FileNotFoundError):
                final = layout.KernelCounts.unpack(counts[layout.ZONE_ID.pack(zone)])
                sandbox.saved.spans.close(zone, final)

    def _open(self, map_id: int) -> Map:
        if map_id not in self._maps:
            self._maps[map_id] = Map.by_id(map_id)
            self.callback(os.close, self._maps[map_id].fd)
        return self._maps[map_id]

    def _deliver(self, event: bytes) -> None:
        for sandbox, zone, *_ in self._spans:
            if layout.ZONE_ID.unpack_from(event)[0] == zone:
                sandbox.record([layout.decode(event, sandbox.saved.spans.opened[zone][0])])
