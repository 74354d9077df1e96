"""What all of an instance's sandboxes share, and the order in which it comes up and goes down."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from miraged.containers.container import Container
from miraged.containers.kit import Kit
from miraged.daemon import gate, head_start
from miraged.daemon.children import Child
from miraged.daemon.config import Config
from miraged.daemon.listening import Listening
from miraged.daemon.recorder import Recorder
from miraged.daemon.reserve import Reserve
from miraged.daemon.sensing import Sensing
from miraged.daemon.witnessing import OnAlert, Witnessing
from miraged.detect.findings import Finding
from miraged.evidence import records
from miraged.evidence.store import Store
from miraged.kernel.enforcer import Enforcer, Sink
from miraged.wire import Message
from miraged.zones import claims, tools, trash
from miraged.zones.claims import Claim
from miraged.zones.zone import Zone

_HELPERS = ("courier", "analyst", "herald", "publisher")


class Host:
    def __init__(self, state_dir: Path, read_config: Callable[[], Config]) -> None:
        self.state_dir = state_dir
        self._folder = os.open(state_dir, os.O_PATH)
        self.read_config = read_config
        self.config = read_config()
        self.reserve = Reserve(state_dir)
        self.sensing: Sensing
        self.inherited: dict[str, Claim] = {}  # An earlier daemon's zones, until adopted or swept.
        self.enforcer: Enforcer
        self.recorder: Recorder
        self.gate: gate.Gate
        self._keepers: Claim
        self._launcher: Child
        self._kit: Kit | None = None
        self._loading = asyncio.Lock()
        self._started = contextlib.AsyncExitStack()
        self._reading = contextlib.ExitStack()

    async def start(self, on_alert: OnAlert, on_found: Callable[[Finding], None]) -> None:
        """After an error, `stop` undoes as much as was done."""
        for name in tools.PACKAGES:
            tools.find(name)
        later = self._started.push_async_callback
        later(trash.finish)
        trash.resume(self.state_dir)
        await self._take_stock()
        later(self._release_keepers)
        gate_claim = Claim.new(self.state_dir, "gate")
        later(gate_claim.release)
        gate_process = gate.start_process()
        self._launcher = Child(head_start.LAUNCHER, None)
        later(lambda: asyncio.gather(gate_process.stop(), self._launcher.stop()))
        loading = head_start.loading()
        # The kernel takes 15 ms over a move between cgroups, and nothing is launched meanwhile.
        loop = asyncio.get_running_loop()
        moving = loop.run_in_executor(None, self._keepers.cgroup.add, self._launcher.pid)
        later(asyncio.wait, [moving])
        self.enforcer = Enforcer(await asyncio.wrap_future(loading))
        self._started.callback(self.enforcer.close)
        self._reading.callback(Listening(self.enforcer).close)
        detection, analyst = self.config.detection, self.spare_uid("analyst")
        self.sensing = Sensing(self.enforcer.loaded, detection, analyst, on_found)
        later(self.sensing.close)
        store = Store(self.state_dir, self.config.origin)
        settings = self.config.witnesses, self.config.tpm
        witnessing = Witnessing(store, *settings, self.spare_uid("courier"), on_alert)
        self.recorder = Recorder(store, witnessing)
        later(self.recorder.close)
        await witnessing.start()
        self.gate = gate.Gate(gate_process, gate_claim, self.enforcer, self.config)
        later(lambda: asyncio.gather(self.gate.stop(), self._launcher.stop()))
        await self.gate.start()
        await moving

    async def join_fleet(self, warn: Callable[[str, records.Figures], None]) -> None:
        if settings := self.config.fleet:
            from miraged.daemon.publishing import Publishing  # A single host does not load it.

            fleet = Publishing(self.recorder.store, settings, self.spare_uid("publisher"), warn)
            self._started.push_async_callback(fleet.close)
            await fleet.start()

    async def stop(self) -> None:
        self._reading.close()  # From here on, events wait in the ring for the next daemon.
        await self._started.aclose()

    @property
    def has_state_dir(self) -> bool:
        """False once the folder is moved or deleted, even if another has taken its name."""
        try:
            return os.path.samestat(os.fstat(self._folder), self.state_dir.stat())
        except FileNotFoundError:
            return False

    @property
    def state_is_deleted(self) -> bool:
        return os.fstat(self._folder).st_nlink == 0

    def spare_uid(self, process: str) -> int:
        """The keepers run as root, so their range of ids is free for the small helpers."""
        return self._keepers.cgroup.first_id + _HELPERS.index(process)

    def new_zone(self, kind: records.Zone, sink: Sink, claim: Claim | None = None) -> Zone:
        claim = claim or Claim.new(self.state_dir, kind)
        return Zone(claim, kind, self.enforcer, self.launch, sink)

    async def container_kit(self) -> Kit:
        async with self._loading:
            if not self._kit:
                self._kit = await asyncio.to_thread(Kit, self.enforcer)
                self._started.callback(self._kit.close)
            return self._kit

    def settle(self, zone: Zone | Container) -> None:
        self.enforcer.drain()
        zone.enforced.settle()

    def launch(self, request: Message, fds: Sequence[int]) -> None:
        if not self._launcher.alive:
            self._launcher.channel.close()
            self._launcher = Child(head_start.LAUNCHER, None)
            self._keepers.cgroup.add(self._launcher.pid)
        self._launcher.channel.send(request, fds)

    async def sweep(self) -> None:
        while self.inherited:
            await self.inherited.popitem()[1].release()
        for cache in self.state_dir.glob("caches/own.*"):
            await trash.discard(self.state_dir, cache)

    async def _take_stock(self) -> None:
        keepers = None
        for found in claims.left_over(self.state_dir):
            if isinstance(found, Path):
                await trash.discard(self.state_dir, found)
            elif found.role == "keepers":
                keepers = found
            else:
                self.inherited[found.folder.name] = found
        self._keepers = keepers or Claim.new(self.state_dir, "keepers")

    async def _release_keepers(self) -> None:
        """The waiters in this cgroup live as long as any sandbox does."""
        unused = self.has_state_dir and not any(self.state_dir.glob("zones/workload.*"))
        if unused or self.state_is_deleted:
            for _ in range(1000):  # The last ones are telling their callers an exit code.
                if not self._keepers.cgroup.pids():
                    break
                await asyncio.sleep(0.001)
            await self._keepers.release()
