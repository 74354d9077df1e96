"""The cgroups that the settings name under `watch` and `observe`."""

import asyncio
import contextlib
import glob
import re
from pathlib import Path

import structlog

from miraged.containers import group, survey
from miraged.containers.container import Container
from miraged.containers.watch import Watches
from miraged.daemon import attaching
from miraged.daemon.responses import Responses
from miraged.daemon.rounds import SECONDS
from miraged.daemon.sandbox import Sandbox
from miraged.daemon.supervisor import Supervisor
from miraged.errors import MiragedError, describe
from miraged.kernel.layout import MAX_CGROUP_LEVEL
from miraged.zones.cgroup import hierarchy

MAX_OBSERVED = 256

log = structlog.get_logger()


class Tenants:
    """A transient daemon observes nothing, as it would never be done, and lifts no watch."""

    def __init__(self, supervisor: Supervisor, responses: Responses, *, transient: bool) -> None:
        self._supervisor = supervisor
        self._host = supervisor.host
        self._responses = responses
        self._transient = transient
        self._watches = Watches(self._host.state_dir)
        self._passed_over: set[int] = set()  # The ids of cgroups that cannot be observed.

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SECONDS)
            await asyncio.shield(self.tend())

    async def tend(self) -> None:
        try:
            await self.apply()
        except (MiragedError, OSError) as error:
            self._responses.tell_operator("hook.missing", {"hooks": describe(error)})

    async def apply(self) -> None:
        async with self._supervisor.attaching:
            wanted = {*self._host.config.watch, *(self._watches.names if self._transient else ())}
            if wanted or self._watches.names:
                await self._watch(wanted)
            await self._observe([] if self._transient else self._host.config.observe)

    async def close(self) -> None:
        """Watches stay. Nothing needs a hook to stay on a cgroup that is only observed."""
        async with self._supervisor.attaching:
            for sandbox in self._observed():
                await self._supervisor.end(sandbox, "daemon_stopped")
            self._transient = True

    async def _watch(self, wanted: set[str]) -> None:
        kit = await self._host.container_kit()
        enrolled = {
            box.zone.saved.cgroup
            for box in self._supervisor.running
            if isinstance(box.zone, Container) and not (box.observed or box.zone.leaving)
        }
        if missing := await asyncio.to_thread(self._watches.keep, kit, wanted, enrolled):
            self._responses.tell_operator("hook.missing", {"hooks": ", ".join(missing)})

    def _observed(self) -> list[Sandbox]:
        return [box for box in self._supervisor.running if box.observed]

    async def _observe(self, patterns: list[str]) -> None:
        matched = _matching(patterns)
        self._passed_over &= matched.keys()
        for sandbox in self._observed():
            if not matched.pop(sandbox.zone.cgroup.id, None):
                gone = not sandbox.zone.cgroup.path.exists()
                await self._supervisor.end(sandbox, "cgroup_gone" if gone else "unobserved")
        for number, path in matched.items():
            if number not in self._passed_over and not attaching.overlapping(
                self._supervisor, path
            ):
                await self._begin(number, path)

    async def _begin(self, number: int, path: Path) -> None:
        name = f"observed-{re.sub('[^A-Za-z0-9_.-]', '_', path.name)[:32]}-{number}"
        try:
            if len(self._observed()) >= MAX_OBSERVED:
                raise MiragedError(f"{MAX_OBSERVED} cgroups are observed already")
            if len(path.relative_to(hierarchy()).parts) > MAX_CGROUP_LEVEL:
                raise MiragedError(f"it is more than {MAX_CGROUP_LEVEL} levels deep")
            if not group.name_of(path).isprintable():
                raise MiragedError("its name is not printable")
            await attaching.observe(self._supervisor, name, path)
        except (MiragedError, OSError) as error:
            self._passed_over.add(number)
            log.warning("cannot observe a cgroup", cgroup=ascii(str(path)), error=describe(error))


def _matching(patterns: list[str]) -> dict[int, Path]:
    """By id, outermost first. miraged's own are left out."""
    matched: dict[int, Path] = {}
    found = (glob.glob(f"{pattern.strip('/')}/", root_dir=hierarchy()) for pattern in patterns)
    for path in sorted(group.path_of(name) for names in found for name in names):
        if not survey.holds_miraged(path):
            with contextlib.suppress(FileNotFoundError):
                matched[path.stat().st_ino] = path
    return matched
