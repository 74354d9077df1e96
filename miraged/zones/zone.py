"""A hostile zone, as the supervisor holds it."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from miraged.errors import MiragedError
from miraged.evidence import records
from miraged.kernel import layout, linux, programs
from miraged.kernel.enforcer import Enforcer, Sink
from miraged.wire import Message, close_all
from miraged.wire_async import AsyncChannel
from miraged.zones import limits, network, placeholder
from miraged.zones.claims import Claim
from miraged.zones.messages import Build, Built, Enter, Failed, Guarded, Holding, Program, Root
from miraged.zones.reguard import Reguard

Launch = Callable[[Message, Sequence[int]], None]

# Far above what a host hands out, since one map holds the links of every namespace.
_FIRST_IFINDEX = 1 << 30


class SavedZone(msgspec.Struct):
    """What a later daemon needs to take a zone over."""

    claim: str
    init: int
    guard_set_id: bool
    placeholders: list[str]
    guarded: list[bytes] = []  # Its read-only mount points.
    writable: list[Guarded] = []


class Zone:
    """Denied everything from the start. `destroy` undoes however much was done."""

    def __init__(
        self, claim: Claim, kind: records.Zone, enforcer: Enforcer, launch: Launch, sink: Sink
    ) -> None:
        self.claim = claim
        self.cgroup = claim.cgroup
        self.enforced = enforcer.add(claim.cgroup.id, kind, layout.OWN_LOOPBACK, sink)
        self.saved = SavedZone(claim.folder.name, 0, False, [])
        self._filter = enforcer.loaded.programs[programs.VETH_FILTER]
        self._hooks = enforcer.hooks
        self._launch = launch
        self._held = contextlib.ExitStack()
        self.link: network.Link
        self.init: int  # A pidfd.

    async def build(self, root: Root, pids: int | None = None) -> None:
        self.enforced.hook(self.cgroup.fd)
        self.saved.guard_set_id = any(mount.writable for mount in root.mounts)
        netns = self._hold(network.new_namespace())
        request = Build(root, str(self.claim.folder), self.cgroup.first_id, limits.most_tasks(pids))
        both = self._furnish(request, netns), self._connect(netns)
        for outcome in await asyncio.gather(*both, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        self.enforced.trace()

    async def adopt(self, saved: SavedZone, rules: Sequence[layout.Rule]) -> None:
        self.saved = saved
        for path in saved.placeholders:
            with contextlib.suppress(OSError):
                self._held.callback(placeholder.release, path, placeholder.hold(path))
        self.enforced.set_rules(rules)
        self.enforced.trace()
        self.enforced.hook(self.cgroup.fd)
        self._find_init()
        netns = self._hold(os.open(f"/proc/{saved.init}/ns/net", os.O_RDONLY))
        await asyncio.to_thread(network.unlink, netns)
        await self._connect(netns)

    def missing_hooks(self) -> list[str]:
        return self._hooks.missing(self.cgroup.fd) + self.link.missing_hooks()

    async def restore_hooks(self) -> None:
        self.enforced.hook(self.cgroup.fd)
        await self.link.restore()

    def enter(self, program: Program, caller: int) -> None:
        self._launch(Enter(program, self.saved.guard_set_id), [caller, self.cgroup.fd, self.init])

    def converse(self, expected: Any, begin: Callable[[int], None]) -> AsyncChannel:
        """A channel whose other end `begin` gives away."""
        ours, theirs = socket.socketpair()
        with theirs:
            begin(theirs.fileno())
        return AsyncChannel(ours, expected)

    async def destroy(self) -> None:
        await self.cgroup.kill()
        self._held.close()
        self.enforced.release()
        await self.claim.release()

    def _hold(self, fd: int) -> int:
        self._held.callback(os.close, fd)
        return fd

    def _find_init(self) -> None:
        self.init = self._hold(linux.pidfd_open(self.saved.init))
        if self.saved.init not in self.cgroup.pids():
            raise ProcessLookupError("the sandbox's init is gone")

    def keep_guards(self, tell: Callable[[str], None]) -> None:
        if self.saved.guard_set_id:
            reguard = Reguard(self.saved.init, self.init, self.saved.guarded, tell)
            self._held.callback(reguard.close)
            reguard.check()

    async def _connect(self, netns: int) -> None:
        ifindex = _FIRST_IFINDEX + self.cgroup.slot
        self.enforced.add_link(ifindex)
        self.link = await asyncio.to_thread(network.Link, netns, ifindex, self._filter)
        self._held.callback(self.link.close)

    async def _furnish(self, request: Build, netns: int) -> None:
        builder = self.converse(
            Holding | Built | Failed, lambda fd: self._launch(request, [fd, self.cgroup.fd, netns])
        )
        with contextlib.closing(builder):
            while not self.saved.init:
                try:
                    message, fds = await builder.receive()
                except EOFError:
                    raise MiragedError("the launcher died while making the sandbox") from None
                match message:
                    case Holding(path):
                        self.saved.placeholders.append(path)
                        self._held.callback(placeholder.release, path, fds.pop())
                    case Built(init, writable):
                        self.saved.init, self.saved.writable = init, writable
                    case Failed(why):
                        raise MiragedError(why)
                close_all(fds)
        self._find_init()
