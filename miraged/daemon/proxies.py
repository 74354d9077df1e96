"""Proxy zones: one for each sandbox or group, started on first use and replaced when it lies."""

import asyncio
import contextlib
import copy
import hashlib
import itertools
import os
import socket
from collections.abc import Sequence

import msgspec

from miraged.addresses import ZONE_V4
from miraged.daemon.host import Host
from miraged.daemon.sandbox import Sandbox
from miraged.daemon.tasks import background
from miraged.errors import MiragedError, describe
from miraged.evidence.records import Record, State
from miraged.folders import disk_usage
from miraged.gate import messages as m
from miraged.policy.model import Limits, Policy
from miraged.text import text
from miraged.wire import close_all
from miraged.zones import environment, limits, proxy, rules, trash
from miraged.zones.messages import Exited, Failed, Program, Streams
from miraged.zones.zone import Zone

START_SECONDS = 15
CACHE_CHECK_SECONDS = 5
_SOCKETS_AT_ONCE = 16
_LAST_WORDS = 300

_generations = itertools.count(1)


def key_for(sandbox: Sandbox) -> str:
    """Empty if it needs no proxy. A group is shared only by those that run the same one."""
    policy = sandbox.policy
    if policy.proxy == "none" or not policy.repositories:
        return ""
    # Proofs get their proxy caught lying, which must cost no group its cache.
    if not policy.group or sandbox.proving:
        return f"own.{sandbox.number}"
    choice = hashlib.sha256(msgspec.json.encode(policy.proxy)).hexdigest()[:16]
    return f"group.{policy.group}.{choice}"


class ProxyZone:
    """Its cache and the gate's digest table live in one folder, and are emptied together."""

    def __init__(self, host: Host, key: str, policy: Policy) -> None:
        self.key = key
        self.members: list[Sandbox] = []
        self.generation = 0
        self.zone: Zone | None = None
        self._host = host
        self._folder = host.state_dir / "caches" / key
        self._proxy = proxy.describe(policy.proxy, self._folder / "cache")
        self.port = self._proxy.port
        self._lock = asyncio.Lock()
        self._held = contextlib.ExitStack()
        self._for_gate: list[int] = []
        self._said = b""

    @property
    def serving(self) -> Zone | None:
        """Not while it is being started or stopped."""
        return None if self._lock.locked() else self.zone

    def join(self, sandbox: Sandbox) -> None:
        if self.zone:
            self._host.settle(self.zone)
            sandbox.open_span(self.zone.enforced)
        self.members.append(sandbox)

    async def leave(self, sandbox: Sandbox) -> None:
        async with self._lock:
            if self.members == [sandbox]:
                await self._stop("unused", empty=self.key.startswith("own."))
            elif self.zone:
                self._host.settle(self.zone)
                sandbox.close_span(self.zone.enforced)
            self.members.remove(sandbox)

    async def ensure(self) -> Zone:
        async with self._lock:
            if not self.members:
                raise MiragedError("no sandbox uses this proxy")
            try:
                return self.zone or await self._start()
            except (MiragedError, OSError) as error:
                await self._stop(f"did not start: {describe(error)}", empty=True)
                raise

    async def offer(self) -> None:
        try:
            await self.ensure()
        except (MiragedError, OSError) as error:
            self._host.gate.send(m.ProxyDown(self.key, describe(error)))
            return
        self._host.gate.send(m.ProxyUp(self.key, self.generation, self.port), self._for_gate)

    def lend_sockets(self, generation: int) -> None:
        if not self.zone or generation != self.generation:
            return  # The gate has been sent ProxyDown for that one.
        with contextlib.ExitStack() as stack:
            lent = [
                stack.enter_context(self.zone.link.new_socket()) for _ in range(_SOCKETS_AT_ONCE)
            ]
            for sock in lent:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 1)  # See ZONE_MARK_PASSES.
            self._host.gate.send(m.ProxySockets(self.key, generation), [s.fileno() for s in lent])

    async def replace(
        self, generation: int, cause: str, *, empty: bool, lied: bool = False
    ) -> None:
        """The next package starts another."""
        async with self._lock:
            if self.zone and generation == self.generation:
                if lied:
                    await self.zone.cgroup.freeze(True)
                    self._record([State(zone="proxy", state="frozen", cause=cause)])
                await self._stop(cause, empty=empty)

    async def halt(self) -> None:
        await self.replace(self.generation, "the daemon stopped", empty=False)

    def _record(self, records: Sequence[Record]) -> None:
        for member in self.members:
            member.record(list(map(copy.copy, records)))

    async def _start(self) -> Zone:
        self._folder.parent.mkdir(0o700, exist_ok=True)
        (self._folder / "cache").mkdir(parents=True, exist_ok=True)
        self.generation, self._said = next(_generations), b""
        self.zone = zone = self._host.new_zone("proxy", self._record)
        for member in self.members:
            member.open_span(zone.enforced)
            member.save()
        zone.enforced.set_rules(rules.for_proxy(self.port))
        limits.apply(zone.cgroup, zone.claim.folder, Limits())
        await zone.build(self._proxy.root)
        listener = self._held.enter_context(zone.link.listener())
        table = os.open(self._folder / "digests", os.O_RDWR | os.O_CREAT, 0o600)
        self._held.callback(os.close, table)
        self._for_gate = [listener.fileno(), table]
        running = background(self._run(zone))
        self._held.callback(running.cancel)
        await self._until_listening(zone, running)
        self._record([State(zone="proxy", state="started", cause="first use")])
        self._held.callback(background(self._supervise(running)).cancel)
        return zone

    async def _run(self, zone: Zone) -> str:
        """Returns how the proxy ended."""
        env = {name.encode(): value.encode() for name, value in environment.for_any_zone().items()}
        argv = [word.encode() for word in self._proxy.argv]
        program = Program(argv, env, self._proxy.root.user, own_stderr=False)
        command = zone.converse(Streams | Exited | Failed, lambda fd: zone.enter(program, fd))
        with contextlib.closing(command), contextlib.suppress(EOFError):
            message, fds = await command.receive()
            self._held.callback(close_all, fds)
            if isinstance(message, Streams):
                self._held.callback(background(self._listen_to(fds[1])).cancel)
                message, _ = await command.receive()
            if isinstance(message, Failed):
                return message.message
            await asyncio.sleep(0.1)  # For its last words.
            return f"exit code {message.code}: {text(self._said.strip())}".removesuffix(": ")
        return "its waiter died"

    async def _listen_to(self, output: int) -> None:
        """At a bounded pace, so that a proxy cannot keep the supervisor busy."""
        os.set_blocking(output, False)
        while True:
            with contextlib.suppress(BlockingIOError):
                self._said = (self._said + os.read(output, 1 << 18))[-_LAST_WORDS:]
            await asyncio.sleep(0.1)

    async def _until_listening(self, zone: Zone, running: asyncio.Task[str]) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + START_SECONDS
        while not running.done() and loop.time() < deadline:
            with zone.link.new_socket() as probe, contextlib.suppress(OSError):
                probe.setblocking(False)
                await asyncio.wait_for(loop.sock_connect(probe, (ZONE_V4, self.port)), 1)
                return
            await asyncio.sleep(0.003)
        why = running.result() if running.done() else f"nothing listens on port {self.port}"
        raise MiragedError(f"the proxy did not start: {why}")

    async def _supervise(self, running: asyncio.Task[str]) -> None:
        while not (await asyncio.wait([running], timeout=CACHE_CHECK_SECONDS))[0]:
            if await asyncio.to_thread(disk_usage, self._folder) > self._host.config.cache_size:
                background(self.replace(self.generation, "its cache is full", empty=True))
                return
        # What a crash left half written would later look like a lie.
        background(self.replace(self.generation, running.result(), empty=True))

    async def _stop(self, cause: str, *, empty: bool) -> None:
        zone, self.zone = self.zone, None
        if zone:
            self._host.gate.send(m.ProxyDown(self.key, cause))
            self._held.close()
            await zone.destroy()
            for member in self.members:
                member.close_span(zone.enforced)
            self._record([State(zone="proxy", state="stopped", cause=cause)])
        if self._folder.exists() and (
            empty
            or await asyncio.to_thread(disk_usage, self._folder) > self._host.config.cache_size
        ):
            await trash.discard(self._host.state_dir, self._folder)
