"""A cgroup that is someone else's, and may be removed at any moment."""

import asyncio
import contextlib
import errno
import itertools
import os
import select
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from miraged import folders
from miraged.errors import MiragedError
from miraged.kernel.hooks import CgroupHooks
from miraged.zones.cgroup import Group, Usage, hierarchy

MAX_CGROUPS = 4096

_OWNER = "trusted.miraged"


def name_of(path: Path) -> str:
    """As /proc/PID/cgroup spells it."""
    return str("/" / path.relative_to(hierarchy()))


def path_of(name: str) -> Path:
    return hierarchy() / name.lstrip("/")


@contextlib.contextmanager
def unless_removed() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise


def walk(top: Path, skip: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """Nearest first, and bounded: a container may nest cgroups without end."""
    waiting = deque([top])
    for _ in range(MAX_CGROUPS):
        if not waiting:
            return
        if not skip(folder := waiting.popleft()):
            yield folder
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                below = (Path(entry.path) for entry in entries if entry.is_dir())
                waiting += itertools.islice(below, max(0, MAX_CGROUPS - len(waiting)))


def require_company(path: Path, hooks: CgroupHooks) -> None:
    """A program attached above with BPF_F_ALLOW_OVERRIDE would stop running where ours are."""
    for cgroup in [path, *path.parents][: len(path.relative_to(hierarchy()).parts) + 1]:
        with folders.opened(cgroup) as fd:
            if hooks.would_displace(fd):
                raise MiragedError(
                    f"a BPF program on {name_of(cgroup)} is attached in a way that allows no "
                    "other. It must be attached with BPF_F_ALLOW_MULTI"
                )


def members(path: Path) -> list[int]:
    """The processes in a cgroup and in all below it."""
    pids: list[int] = []
    for folder in walk(path):
        with contextlib.suppress(OSError):  # It is gone, or threaded and so listed in its parent.
            pids += map(int, (folder / "cgroup.procs").read_text().split())
    return pids


class Foreign(Group):
    @property
    def exists(self) -> bool:
        """Its path may by now be another's."""
        with unless_removed():
            return self.path.stat().st_ino == self.id
        return False

    @property
    def populated(self) -> bool:
        with unless_removed():
            return "populated 1" in (self.path / "cgroup.events").read_text() and self.exists
        return False

    @property
    def frozen(self) -> bool:
        with unless_removed():
            return super().frozen
        return False

    def pids(self) -> list[int]:
        return members(self.path)

    def usage(self) -> Usage:
        with unless_removed():
            return super().usage()
        return Usage(0, 0, None)

    async def freeze(self, frozen: bool) -> None:
        with unless_removed():
            if self.exists:
                await super().freeze(frozen)

    async def kill(self) -> None:
        with unless_removed():
            if self.exists:
                await super().kill()
                await super().freeze(False)  # An engine will not remove one that looks paused.

    def claim(self, state_dir: Path) -> None:
        """Marks it as one instance's, so that another does not take its hooks for leftovers."""
        owner = os.fsencode(state_dir.resolve())
        try:
            os.setxattr(self.fd, _OWNER, owner, os.XATTR_CREATE)
        except FileExistsError:
            other = os.getxattr(self.fd, _OWNER)
            if other != owner and os.path.exists(other):
                raise MiragedError(
                    f"the miraged on {os.fsdecode(other)} already has {name_of(self.path)}"
                ) from None
            os.setxattr(self.fd, _OWNER, owner)

    def disclaim(self) -> None:
        with contextlib.suppress(OSError):
            os.removexattr(self.fd, _OWNER)

    @contextlib.contextmanager
    def when_empty(self, act: Callable[[], None]) -> Iterator[None]:
        # The kernel signals a change with POLLPRI, which the event loop cannot wait for itself.
        with (self.path / "cgroup.events").open("rb", 0) as events, select.epoll() as poll:
            loop = asyncio.get_running_loop()

            def changed() -> None:
                with unless_removed():
                    if b"populated 1" in os.pread(events.fileno(), 256, 0):
                        return
                loop.remove_reader(poll.fileno())
                act()

            poll.register(events, select.EPOLLPRI)
            loop.add_reader(poll.fileno(), changed)
            try:
                changed()
                yield
            finally:
                loop.remove_reader(poll.fileno())
