"""What the supervisor does twice a second: count, check, sign, and hold what it cannot record."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable

import structlog

from miraged.daemon import disk
from miraged.daemon.responses import Responses
from miraged.daemon.sandbox import DISK_FULL, HOLDS, NO_QUORUM, Sandbox
from miraged.daemon.supervisor import Supervisor
from miraged.daemon.tasks import background
from miraged.daemon.vigil import LOG_FULL, Vigil
from miraged.errors import describe
from miraged.evidence import retention

SECONDS = 0.5
_ROUNDS_A_PING = 10

log = structlog.get_logger()


def settle(supervisor: Supervisor) -> None:
    supervisor.host.enforcer.drain()
    for zone in supervisor.host.enforcer.zones.values():
        zone.settle()


class Rounds:
    def __init__(self, supervisor: Supervisor, responses: Responses, vigil: Vigil) -> None:
        self.signed = time.monotonic()
        self.on_state_dir_gone: Callable[[], None] = lambda: None
        self._supervisor = supervisor
        self._host = supervisor.host
        self._responses = responses
        self._vigil = vigil
        self._short = False  # Of disk.
        self._hogs: dict[Sandbox, int] = {}

    async def run(self) -> None:
        """Signing may wait for the disk, and the checks must not."""
        checks = self._repeat(self._check), self._repeat(self._keep_evidence)
        await asyncio.gather(*checks, self._prune())

    async def _prune(self) -> None:
        while True:
            store, settings = self._host.recorder.store, self._host.config.retention
            try:
                if count := await asyncio.to_thread(retention.prune_if_due, store, settings):
                    log.info("pruned", runs=count)
            except OSError as error:
                log.error("cannot prune old runs", error=describe(error))
            await asyncio.sleep(retention.EVERY_SECONDS)

    async def _repeat(self, work: Callable[[int], Awaitable[None]]) -> None:
        for number in itertools.count(1):
            await asyncio.sleep(SECONDS)
            if not self._host.has_state_dir:
                self.on_state_dir_gone()
                return
            try:
                await work(number)
            except Exception:
                log.exception("a round failed")

    async def _check(self, number: int) -> None:
        settle(self._supervisor)
        await self._vigil.check_hooks()
        if self._supervisor.running and number % _ROUNDS_A_PING == 0:
            background(self._host.gate.flush())  # One that does not answer is replaced.

    async def _keep_evidence(self, _: int) -> None:
        host = self._host
        writable = True
        try:
            await host.recorder.checkpoint()
            self.signed = time.monotonic()
        except OSError as error:
            log.error("cannot write evidence", error=describe(error))
            writable = False
        crowded = await self._check_disk(writable)
        held = NO_QUORUM if host.recorder.witnessing.overdue else ""
        held = DISK_FULL if crowded else held
        changes = [self._tend(box, held) for box in self._supervisor.running]
        await asyncio.gather(*filter(None, changes))
        if self._short:
            host.reserve.give_up()
        await self._responses.alerting.save()

    async def _check_disk(self, writable: bool) -> bool:
        """True if every run must stop. If some filled the disk, the others use the reserve."""
        reserve = self._host.reserve
        was_short, self._short = self._short, reserve.low
        if not self._short:
            self._hogs = {}
            reserve.keep()
            return not writable
        figures = {"free_bytes": reserve.free}
        if not was_short:
            self._hogs = await disk.find_hogs(self._supervisor.running, reserve)
            for hog, size in self._hogs.items():
                self._responses.on_sandbox(
                    hog, DISK_FULL, "warning", figures | {"culprit_bytes": size}
                )
            if self._hogs:
                return False
            self._responses.tell_operator(DISK_FULL, figures)
        elif self._hogs and reserve.free < reserve.size // 2:  # They were not the whole cause.
            self._hogs = {}
            self._responses.tell_operator(DISK_FULL, figures)
        return not self._hogs or not writable

    def _tend(self, sandbox: Sandbox, held: str) -> Awaitable[None] | None:
        """Returns any freeze or thaw that is due. A task for each idle sandbox costs too much."""
        if sandbox.unsaved and not sandbox.ending:
            with contextlib.suppress(OSError):
                sandbox.save()
        sandbox.notice_thaw()
        if self._vigil.check_log(sandbox):
            return sandbox.freeze(LOG_FULL)
        if held := DISK_FULL if sandbox in self._hogs else held:
            return sandbox.freeze(held)
        return sandbox.thaw(f"{sandbox.frozen_by} is over") if sandbox.frozen_by in HOLDS else None
