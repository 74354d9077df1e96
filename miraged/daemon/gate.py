"""The supervisor's side of the gate: keeps one running, and routes what it says."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

import structlog

from miraged.daemon import gate_guard, head_start
from miraged.daemon.children import Child
from miraged.daemon.config import Config
from miraged.daemon.sandbox import Sandbox
from miraged.daemon.tasks import background
from miraged.errors import MiragedError
from miraged.evidence import clock
from miraged.evidence.describe import describe
from miraged.evidence.records import Gap, Record, Socket
from miraged.gate import messages as m
from miraged.kernel import layout
from miraged.kernel.enforcer import Enforcer
from miraged.policy.addresses import Network, pinned
from miraged.wire import Message, WireError, close_all
from miraged.zones.claims import Claim

_PATIENCE = 20
_RESTART_PAUSE = 0.2

ProxyRequest = m.NeedProxy | m.NeedSockets | m.ProxyStalled | m.ProxyLied

log = structlog.get_logger()


def start_process() -> Child:
    return Child(head_start.GATE, m.FromGate)


def _log_refusals(records: Sequence[Record]) -> None:
    for record in records:
        # libc connects a UDP socket to each address only to sort them.
        if isinstance(record, Socket) and record.protocol != "udp":
            log.warning("the kernel refused the gate", what=describe(record))


class Gate:
    def __init__(self, child: Child, claim: Claim, enforcer: Enforcer, config: Config) -> None:
        self.claim = claim
        self.on_found: Callable[[Sandbox, m.Found], None] = lambda *_: None
        self.on_proxy: Callable[[ProxyRequest], None] = lambda _: None
        self.enforced = enforcer.add(claim.cgroup.id, "proxy", layout.MARK_PASSES, _log_refusals)
        self.child = child
        self._hooks = enforcer.hooks
        self._config = config
        self.roots = b"\n".join(Path(path).read_bytes() for path in config.extra_roots)
        self._addresses: list[Network] = []
        self._open: dict[int, tuple[Sandbox, str]] = {}
        self._pins: dict[int, list[Network]] = {}
        self._waiting: list[tuple[Message, asyncio.Future[None]]] = []
        self._reader: asyncio.Task[None] | None = None
        self._up = asyncio.Event()
        self.restarts = 0

    async def start(self) -> None:
        self.enforced.hook(self.claim.cgroup.fd)
        await self._configure()
        self._reader = background(self._run())

    async def stop(self) -> None:
        if self._reader:
            self._reader.cancel()
        await self.child.stop()

    @property
    def up(self) -> bool:
        return self._up.is_set()

    def restore_hooks(self) -> list[str]:
        """Returns those that were missing."""
        if missing := self._hooks.missing(self.claim.cgroup.fd):
            self.enforced.hook(self.claim.cgroup.fd)
        return [f"the gate's {hook}" for hook in missing]

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        if self.up:
            self.child.channel.send(message, fds)

    async def open(self, sandbox: Sandbox, proxy: str) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._up.wait(), _PATIENCE)
        self._admit(sandbox, proxy)
        self._introduce(sandbox, proxy)
        if not await self._expect(m.Opened(sandbox.number)):
            raise MiragedError("the gate did not take the sandbox; see the daemon's log")

    async def reload(self, sandbox: Sandbox, proxy: str) -> None:
        """A gate that is lost meanwhile is followed by one that is given the new policy."""
        self._admit(sandbox, proxy)
        if self.up:
            policy = sandbox.saved.request.policy
            self.send(m.ReloadSandbox(sandbox.number, policy, sandbox.secrets, proxy))
            await self._expect(m.Reloaded(sandbox.number))

    async def close(self, sandbox: Sandbox) -> None:
        if sandbox.number in self._open:
            if self.up:
                self.send(m.CloseSandbox(sandbox.number))
                await self._expect(m.Closed(sandbox.number))
            if self._open.pop(sandbox.number, None):  # A stop and an end may both be here.
                del self._pins[sandbox.number]
            self._guard()

    async def flush(self) -> None:
        if self.up:
            self.send(m.Flush())
            await self._expect(m.Flushed())

    def _admit(self, sandbox: Sandbox, proxy: str) -> None:
        self._open[sandbox.number] = sandbox, proxy
        self._pins[sandbox.number] = pinned(sandbox.policy)
        self._guard()

    def _guard(self) -> None:
        pins = set().union(*self._pins.values())
        rules = gate_guard.rules(pins, self._addresses, self._config.outbound)
        self.enforced.set_rules(
            [*rules, *gate_guard.shield(self._config.metrics_address, self._addresses)]
        )

    def _introduce(self, sandbox: Sandbox, proxy: str) -> None:
        saved = sandbox.saved
        opening = m.OpenSandbox(
            sandbox=sandbox.number,
            policy=saved.request.policy,
            authority=saved.authority,
            secrets=sandbox.secrets,
            proxy=proxy,
            spent=saved.spent,
            information=saved.information,
        )
        self.send(opening, [listener.fileno() for listener in sandbox.listeners])

    async def _expect(self, answer: Message) -> bool:
        """False if the gate died first. One that has hung is made to."""
        waiter = answer, asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        try:
            async with asyncio.timeout(_PATIENCE):
                await waiter[1]
        except TimeoutError:
            self._lose()
            return False
        except EOFError:
            return False
        finally:
            self._waiting.remove(waiter)
        return True

    async def _configure(self) -> None:
        cgroup = self.claim.cgroup
        self._addresses = await asyncio.to_thread(gate_guard.host_addresses)
        self._guard()
        await asyncio.to_thread(cgroup.add, self.child.pid)
        settings = m.Configure(cgroup.first_id, self.roots, self._config.outbound_proxy)
        self.child.channel.send(settings)
        try:
            async with asyncio.timeout(_PATIENCE):
                await self.child.channel.receive()
        except (EOFError, TimeoutError):
            raise MiragedError("the gate did not start; see the daemon's log") from None
        self._up.set()

    def _lose(self) -> None:
        if self.up:
            self._up.clear()
            self.restarts += 1
            for sandbox, _ in self._open.values():
                sandbox.record([Gap(process="gate", since=clock.now())])
        self.child.channel.close()
        for _, future in self._waiting:
            if not future.done():
                future.set_exception(EOFError())

    async def _run(self) -> None:
        while True:
            with contextlib.suppress(EOFError, WireError):
                while True:
                    message, fds = await self.child.channel.receive()
                    close_all(fds)
                    self._take(message)
            log.error("the gate stopped; starting another")
            self._lose()
            while not self.up:
                await self.child.stop()
                await asyncio.sleep(_RESTART_PAUSE)
                with contextlib.suppress(MiragedError, OSError):
                    self.child = start_process()
                    await self._configure()
            for sandbox, proxy in self._open.values():
                self._introduce(sandbox, proxy)

    def _take(self, message: Message) -> None:
        if isinstance(message, m.Report | m.Spent):
            if found := self._open.get(message.sandbox):
                found[0].hear(message)
        elif isinstance(message, m.Found):
            if found := self._open.get(message.sandbox):
                self.on_found(found[0], message)
        elif isinstance(message, ProxyRequest):
            self.on_proxy(message)
        else:
            futures = (f for answer, f in self._waiting if answer == message and not f.done())
            if future := next(futures, None):
                future.set_result(None)
