"""A container, or an observed cgroup, as the supervisor holds it."""

import asyncio
import contextlib
import errno
import os
import socket
from pathlib import Path
from typing import Literal

import msgspec

from miraged.containers import gateway, group, interfaces, mounts, rules, survey
from miraged.containers.fence import Fence
from miraged.containers.kit import Kit
from miraged.errors import MiragedError, describe
from miraged.kernel import layout, programs
from miraged.kernel.enforcer import Sink
from miraged.kernel.linux import boot_id
from miraged.kernel.mountinfo import Entry
from miraged.policy.addresses import dialled
from miraged.policy.model import Limits, Policy
from miraged.zones import network

Mode = Literal["enforce", "audit", "observe"]

_FLAGS = {"enforce": 0, "audit": layout.PASSIVE, "observe": layout.PASSIVE | layout.OBSERVED}
_FIRST_IFINDEX = 3 << 29  # Above those of the zones that miraged builds.


class SavedContainer(msgspec.Struct, kw_only=True):
    """What a later daemon needs to take a container over."""

    mode: Mode
    cgroup: str
    cgroup_id: int = 0
    boot: str = msgspec.field(default_factory=boot_id)
    netns: int = 0  # Its inode.
    qdiscs: list[int] = []
    callers: int = 0  # The id of that map.


def check_policy(policy: Policy) -> None:
    if policy.limits != Limits():
        raise MiragedError(
            "the container's engine owns its cgroup, so miraged cannot enforce `limits` on it. "
            "Set them in the engine, and remove them from the policy"
        )


class Container:
    """`destroy` undoes however much was done, and leaves the processes and the cgroup alone."""

    def __init__(self, saved: SavedContainer, kit: Kit, state_dir: Path, sink: Sink) -> None:
        self.saved = saved
        self.cgroup = group.Foreign(group.path_of(saved.cgroup))
        with contextlib.ExitStack() as held:
            held.callback(os.close, self.cgroup.fd)
            if saved.boot != boot_id() or saved.cgroup_id not in (0, self.cgroup.id):
                raise MiragedError(f"the cgroup {saved.cgroup} is now another's")
            self.cgroup.claim(state_dir)
            self._held = held.pop_all()
        saved.cgroup_id = self.cgroup.id
        flags = _FLAGS[saved.mode] | layout.TRACED
        self.enforced = kit.enforcer.add(self.cgroup.id, "workload", flags, sink)
        self.init = self._hold(os.eventfd(0))  # Readable once the container has no process.
        self.link: network.Link
        self.leaving = False  # It is about to be detached.
        self._kit = kit
        self._hooks = kit.hooks[saved.mode]
        self._policy = Policy(version=1)
        self._netns = -1
        self._fence: Fence | None = None
        self._faults: list[str] = []
        self._following: asyncio.Task[None] | None = None
        self._busy = asyncio.Lock()

    async def take(self, policy: Policy, number: int) -> None:
        """From nobody, or from an earlier daemon. `number` is unique among this daemon's."""
        group.require_company(self.cgroup.path, self._hooks)
        if self.saved.mode != "observe":
            self._policy = policy
            self._netns = self._hold(self._open_netns())
            changes = self._held.enter_context(interfaces.changes(self._netns))
            own = await self._read_network()
            if self.saved.mode == "enforce":
                await self._enclose(own, _FIRST_IFINDEX + number)
            self._held.enter_context(self.cgroup.when_empty(lambda: os.eventfd_write(self.init, 1)))
            self._following = asyncio.create_task(self._follow(changes))
        self._hooks.place(self.cgroup.fd)

    def check(self, policy: Policy) -> None:
        """Raises unless `apply` can honour it."""
        check_policy(policy)
        if policy.mode != self.saved.mode:
            raise MiragedError("a container cannot change its mode: detach it, and attach it again")
        survey.check_secrets(self._mounts(), (Path(each.file) for each in policy.credentials))

    def can_write(self, path: Path) -> bool:
        return bool(mounts.exposing([mount for mount in self._mounts() if mount.writable], path))

    async def apply(self, policy: Policy) -> None:
        async with self._busy:
            if self._netns >= 0:
                self._policy = policy
                await self._read_network()
                if self._fence:
                    await asyncio.to_thread(gateway.divert, self._netns, dialled(policy))

    def missing_hooks(self) -> list[str]:
        """A container that has just ended takes its hooks with it, and that is no fault."""
        with group.unless_removed():
            missing = self._hooks.missing(self.cgroup.fd)
            if self._fence:
                missing += self._faults + self._fence.missing() + self.link.missing_hooks()
            return missing if missing and self.cgroup.populated else []
        return []

    async def restore_hooks(self) -> None:
        async with self._busy:
            if self._netns >= 0 or self.saved.mode == "observe":
                with group.unless_removed():
                    self._hooks.place(self.cgroup.fd)
            if self._fence:
                await asyncio.to_thread(self._fence.restore)
                await self.link.restore()

    async def destroy(self) -> None:
        async with self._busy:
            if self._following:
                self._following.cancel()
                await asyncio.wait([self._following])
            with group.unless_removed():
                self._hooks.remove(self.cgroup.fd)
            fence, self._fence = self._fence, None
            if fence:
                await asyncio.to_thread(fence.remove)
                await asyncio.to_thread(gateway.disconnect, self._netns)
            self.cgroup.disclaim()
            self._netns = -1
            self._held.close()
            self.enforced.release()

    def _hold(self, fd: int) -> int:
        self._held.callback(os.close, fd)
        return fd

    def _mounts(self) -> list[Entry]:
        for pid in self.cgroup.pids():
            with contextlib.suppress(OSError):
                return mounts.read(pid)
        return []

    def _open_netns(self) -> int:
        for pid in self.cgroup.pids():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                netns = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
                if os.fstat(netns).st_ino == self.saved.netns:
                    return netns
                os.close(netns)
        raise MiragedError("the container has ended")

    async def _read_network(self) -> interfaces.Network:
        own = await asyncio.to_thread(interfaces.read, self._netns)
        self._faults = own.faults
        self.enforced.set_rules(rules.for_container(self._policy, own))
        self.enforced.lease(bool(self._policy.direct or self._policy.inbound))
        return own

    async def _enclose(self, own: interfaces.Network, ifindex: int) -> None:
        self._fence = fence = Fence(self._kit, self.cgroup.id, self._netns, self.saved.qdiscs)
        if self.saved.callers and self._policy.inbound:
            await asyncio.to_thread(fence.inherit_callers, self.saved.callers)
        self.saved.callers = self._kit.maps["callers"].id
        await asyncio.to_thread(fence.cover, own.veths)
        await asyncio.to_thread(fence.close_loopback)
        self.enforced.add_link(ifindex)
        program = self._kit.enforcer.loaded.programs[programs.VETH_FILTER]
        self.link = await asyncio.to_thread(gateway.connect, self._netns, ifindex, program)
        self._held.callback(self.link.close)
        await asyncio.to_thread(gateway.divert, self._netns, dialled(self._policy))

    async def _follow(self, changes: socket.socket) -> None:
        """An engine may connect a running container to another network."""
        while True:
            try:
                await asyncio.get_running_loop().sock_recv(changes, 1)
                while True:
                    changes.recv(1)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.ENOBUFS):
                    raise
            async with self._busy:
                try:
                    own = await self._read_network()
                    if self._fence:
                        await asyncio.to_thread(self._fence.cover, own.veths)
                except (MiragedError, OSError) as error:
                    self._faults = [describe(error)]
