"""Arms the sensor on cgroups that are busy, keeps an analyst running for them, and passes on what
it finds. Until a cgroup has been busy there is no sensor, no perf event and no analyst."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import structlog
from msgspec.structs import replace

from miraged.analyst.messages import Configure, Looked
from miraged.daemon.children import Child
from miraged.daemon.tasks import background
from miraged.detect.findings import Alerts, Finding, Verdicts
from miraged.detect.settings import DetectionSettings
from miraged.errors import MiragedError, describe
from miraged.evidence.records import Coverage
from miraged.kernel import libbpf, sensors
from miraged.kernel.enforcer import Sink
from miraged.kernel.programs import Loaded
from miraged.wire import close_all

_ROUND = 0.5
# Seconds of CPU. Use above 2% builds up credit, and 30 s of rest spend the most there can be.
_LEAK, _BUSY, _MOST = 0.01, 0.25, 0.6
_LINGER = 30  # An analyst waits this long for the next busy cgroup.
_PATIENCE = 10
_RETRY = 30
_GOOD_LOOKS = 10  # In a row, to end a spell of under-sampling.

log = structlog.get_logger()


@dataclass
class _Watched:
    name: str
    sink: Sink
    fd: int
    used: float = 0
    credit: float = 0
    armed: bool = False
    ticking: bool = False
    retry_at: float = 0
    good_looks: int = 0
    coverage: Coverage = field(default_factory=lambda: Coverage(state="sampled"))

    def __post_init__(self) -> None:
        self.id = os.fstat(self.fd).st_ino
        self.stat = os.open("cpu.stat", os.O_RDONLY, dir_fd=self.fd)
        self.used = self._usage()

    def is_busy(self) -> bool:
        before, self.used = self.used, self._usage()
        self.credit = min(max(self.credit + self.used - before - _LEAK, 0), _MOST)
        return self.credit > (0 if self.armed else _BUSY) and time.monotonic() > self.retry_at

    def cover(self, coverage: Coverage) -> None:
        self.good_looks = 0
        if coverage.state != self.coverage.state:
            self.coverage = coverage
            self.sink([replace(coverage)])

    def _usage(self) -> float:
        try:
            return int(os.pread(self.stat, 64, 0).split()[1]) / 1e6
        except OSError:  # Its owner has removed it.
            return self.used


class Sensing:
    def __init__(
        self,
        loaded: Loaded,
        settings: DetectionSettings,
        uid: int,
        on_found: Callable[[Finding], None],
    ) -> None:
        self._source = loaded.sensor_source
        self._settings = settings
        self._uid = uid
        self._on_found = on_found
        self._on = settings.sensor != "none" and os.path.exists(libbpf.BTF)
        self._counters = sensors.available_counters() if settings.sensor == "auto" else None
        self._sensor: sensors.Sensor | None = None
        self._watched: dict[str, _Watched] = {}
        self._alerts = Alerts()
        self._thread = ThreadPoolExecutor(1)  # All that touches the sensor, in order.
        self._rounds: asyncio.Task[None] | None = None
        self._analysis: asyncio.Task[None] | None = None

    @property
    def sensors(self) -> list[str]:
        cache = "cache counters" if self._counters else "cache probe"
        return [cache, "clock polling", "cpu time"] if self._on else []

    def add(self, name: str, cgroup: Path, sink: Sink) -> None:
        if self._on:
            self._watched[name] = _Watched(name, sink, os.open(cgroup, os.O_RDONLY))
            if not self._rounds or self._rounds.done():
                self._rounds = background(self._run())

    def remove(self, name: str) -> None:
        if watched := self._watched.pop(name, None):
            self._alerts.forget(name)
            self._thread.submit(self._release, watched)

    async def close(self) -> None:
        for name in list(self._watched):
            self.remove(name)
        for task in filter(None, (self._rounds, self._analysis)):
            task.cancel()
            await asyncio.wait([task])
        await asyncio.to_thread(self._thread.shutdown)
        if self._sensor:
            self._sensor.close()

    async def _run(self) -> None:
        while self._watched:
            await asyncio.sleep(_ROUND)
            for name, watched in list(self._watched.items()):
                if self._watched.get(name) is watched and watched.is_busy() != watched.armed:
                    await self._switch(watched)

    async def _switch(self, watched: _Watched) -> None:
        work = self._disarm if watched.armed else self._arm
        try:
            await asyncio.wrap_future(self._thread.submit(work, watched))
        except (MiragedError, OSError) as error:
            if self._watched.get(watched.name) is watched:  # Or its cgroup has just gone.
                log.error("cannot sense", sandbox=watched.name, error=describe(error))
                watched.cover(Coverage(state="unwatched", cause="sensor_failed"))
            watched.retry_at = time.monotonic() + _RETRY
            return
        watched.armed = watched.ticking = not watched.armed
        if watched.armed and (not self._analysis or self._analysis.done()):
            self._analysis = background(self._analyse())

    def _arm(self, watched: _Watched) -> None:
        self._sensor = self._sensor or sensors.Sensor(self._source, self._counters)
        self._sensor.arm(watched.fd)

    def _disarm(self, watched: _Watched) -> None:
        if self._sensor:
            self._sensor.disarm(watched.id)

    def _release(self, watched: _Watched) -> None:
        self._disarm(watched)
        close_all([watched.fd, watched.stat])

    @property
    def _armed(self) -> dict[str, _Watched]:
        return {str(each.id): each for each in self._watched.values() if each.armed}

    async def _analyse(self) -> None:
        while self._armed:
            try:
                await self._hear_analyst()
            except (EOFError, MiragedError, OSError) as error:
                cause = "analyst_stalled" if isinstance(error, TimeoutError) else "analyst_died"
                log.error("lost the analyst; starting another", cause=cause)
                for watched in self._armed.values():
                    watched.cover(Coverage(state="unwatched", cause=cause))
                await asyncio.sleep(1)

    async def _hear_analyst(self) -> None:
        assert self._sensor
        async with contextlib.AsyncExitStack() as held:
            analyst = Child("miraged.analyst", Looked)
            held.push_async_callback(analyst.stop)
            settings = Configure(self._uid, self._settings, self._sensor.kind)
            analyst.channel.send(settings, [self._sensor.ring_fd])
            needed = time.monotonic()
            while time.monotonic() < needed + _LINGER:
                async with asyncio.timeout(_PATIENCE):
                    looked, fds = await analyst.channel.receive()
                close_all(fds)
                if armed := self._armed:
                    needed = time.monotonic()
                    self._take(looked.verdicts, armed)

    def _take(self, verdicts: Verdicts, armed: dict[str, _Watched]) -> None:
        assert self._sensor
        for key, watched in armed.items():
            if watched.ticking == (key in verdicts.resting):
                watched.ticking = not watched.ticking
                self._thread.submit(self._sensor.set_ticking, watched.id, watched.ticking)
            if cause := verdicts.thin.get(key):
                watched.cover(Coverage(state="under_sampled", cause=cause))
                continue
            watched.good_looks += key in verdicts.thin
            if watched.coverage.state == "unwatched" or watched.good_looks >= _GOOD_LOOKS:
                watched.cover(Coverage(state="sampled"))
        for finding in verdicts.findings:
            if culprit := armed.get(finding.culprit):
                peers = [armed[key].name for key in finding.peers if key in armed]
                named = replace(finding, culprit=culprit.name, peers=peers)
                if self._alerts.is_news(named, time.monotonic() * 1000):
                    self._on_found(named)
