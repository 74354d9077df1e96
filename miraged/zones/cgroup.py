"""cgroup v2. A numbered cgroup is also the claim on that number's range of user ids."""

import asyncio
import contextlib
import errno
import fcntl
import functools
import os
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from miraged.errors import MiragedError
from miraged.kernel import mountinfo
from miraged.zones.users import IDS

# Above the ranges that distributions and systemd give to users and containers.
FIRST_ID = 0x70000000
SLOTS = 4000

_PATIENCE = 30
_UNRECORDED = stat.S_ISVTX | 0o700  # A cgroup's mode, until its maker has a record of it.


@functools.cache
def hierarchy() -> Path:
    for entry in mountinfo.parse(Path("/proc/self/mountinfo").read_bytes()):
        if entry.kind == "cgroup2":
            return entry.target
    raise MiragedError(
        "cgroup v2 is not mounted: boot with systemd.unified_cgroup_hierarchy=1, "
        "or mount -t cgroup2 none /sys/fs/cgroup"
    )


def _parent() -> Path:
    """Outside any service's cgroup, so that zones outlive the daemon. Instances share it."""
    return hierarchy() / "miraged"


class Usage(NamedTuple):
    processes: int
    cpu_seconds: float
    memory: int | None


class Group:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self.id = os.fstat(self.fd).st_ino

    def pids(self) -> list[int]:
        return list(map(int, (self.path / "cgroup.procs").read_text().split()))

    def usage(self) -> Usage:
        microseconds = int((self.path / "cpu.stat").read_text().split()[1])
        memory = self.path / "memory.current"
        used = int(memory.read_text()) if memory.exists() else None
        return Usage(len(self.pids()), microseconds / 1e6, used)

    @property
    def frozen(self) -> bool:
        return (self.path / "cgroup.freeze").read_text() == "1\n"

    async def freeze(self, frozen: bool) -> None:
        """Returns when the kernel confirms it."""
        (self.path / "cgroup.freeze").write_text(str(int(frozen)))
        await self._until(f"frozen {int(frozen)}")

    async def kill(self) -> None:
        (self.path / "cgroup.kill").write_text("1")
        await self._until("populated 0")

    async def _until(self, state: str) -> None:
        """Polls, because the kernel holds back a notice that follows another within 10 ms."""
        deadline = time.monotonic() + _PATIENCE
        while state not in (self.path / "cgroup.events").read_text():
            if time.monotonic() > deadline:
                raise MiragedError(f"{self.path} did not reach {state!r} in {_PATIENCE} s")
            await asyncio.sleep(0.001)


class Cgroup(Group):
    """One that miraged made."""

    def __init__(self, slot: int) -> None:
        super().__init__(_parent() / str(slot))
        self.slot = slot
        self.first_id = FIRST_ID + slot * IDS

    @classmethod
    def claim(cls, record: Callable[["Cgroup"], None] = lambda _: None) -> "Cgroup":
        """Should the caller die before it has done `record`, `sweep` removes the cgroup."""
        made = cls._make()
        try:
            record(made)
        except OSError:
            made.remove()
            raise
        os.fchmod(made.fd, 0o755)
        return made

    @classmethod
    def sweep(cls) -> None:
        for path in _parent().glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if path.stat().st_mode & stat.S_ISVTX:
                    cls._seize(int(path.name)).remove()

    @classmethod
    def _seize(cls, slot: int) -> "Cgroup":
        """The lock tells a maker that is slow from one that is dead."""
        found = cls(slot)
        try:
            fcntl.flock(found.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            now = found.path.stat()
            if now.st_ino != found.id or not now.st_mode & stat.S_ISVTX:
                raise FileExistsError
        except OSError:
            os.close(found.fd)
            raise
        return found

    @classmethod
    def _make(cls) -> "Cgroup":
        while True:
            _parent().mkdir(exist_ok=True)
            # Another instance may take the slot first, or remove the parent as it leaves.
            with contextlib.suppress(FileExistsError, FileNotFoundError, BlockingIOError):
                taken = set(os.listdir(_parent()))
                slot = next((n for n in range(SLOTS) if str(n) not in taken), None)
                if slot is None:
                    raise MiragedError(f"this host already has its limit of {SLOTS} zones")
                (_parent() / str(slot)).mkdir(_UNRECORDED)
                return cls._seize(slot)

    @classmethod
    def find(cls, slot: int, cgroup_id: int) -> "Cgroup | None":
        """The very cgroup that an earlier daemon made in this boot, not a later one in its slot."""
        try:
            found = cls(slot)
        except FileNotFoundError:
            return None
        if found.id == cgroup_id:
            return found
        os.close(found.fd)
        return None

    def add(self, pid: int) -> None:
        (self.path / "cgroup.procs").write_text(str(pid))

    def remove(self) -> None:
        try:
            self.path.rmdir()
        finally:
            os.close(self.fd)
        try:
            _parent().rmdir()
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.ENOENT):
                raise
