"""Keeps room for the evidence. When the disk runs low, runs stop before a record is lost."""

import asyncio
import contextlib
import errno
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from miraged.daemon.sandbox import Sandbox
from miraged.evidence import clock
from miraged.folders import disk_usage

MAX_RESERVE = 16 << 20


class Reserve:
    """A file that is given up when the disk fills, so that what follows can still be recorded."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._path = state_dir / "reserve"
        found = os.statvfs(state_dir)
        self.size = min(MAX_RESERVE, found.f_blocks * found.f_frsize // 16)

    @property
    def free(self) -> int:
        found = os.statvfs(self._state_dir)
        return found.f_bavail * found.f_frsize

    @property
    def low(self) -> bool:
        """Having been given up, the reserve comes back only with room to spare."""
        return self.free < self.size * (1 if self._path.exists() else 4)

    def keep(self) -> None:
        if not self._path.exists():
            with self._path.open("wb") as file, contextlib.suppress(OSError):
                os.posix_fallocate(file.fileno(), 0, self.size)

    def give_up(self) -> None:
        self._path.unlink(missing_ok=True)

    def require_room(self) -> None:
        if self.low:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._state_dir))
        self.keep()


async def find_hogs(sandboxes: list[Sandbox], reserve: Reserve) -> dict[Sandbox, int]:
    """Each sandbox whose files explain most of the room that has gone since it started."""
    own = [box for box in sandboxes if box.free_at_start]
    sizes = await asyncio.to_thread(lambda: list(map(_used_by, own)))
    return {
        sandbox: size
        for sandbox, size in zip(own, sizes, strict=True)
        if size >= max(reserve.size, (sandbox.free_at_start - reserve.free) // 2)
    }


def _used_by(sandbox: Sandbox) -> int:
    assert sandbox.log
    scratch, since = sandbox.built.claim.folder, clock.seconds(sandbox.log.start.time)
    used = disk_usage(scratch) + _unlinked(sandbox, scratch)
    for mount in sandbox.built.saved.writable:
        with contextlib.suppress(OSError):
            if os.stat(mount.source).st_dev == scratch.stat().st_dev:
                used += _changed(mount.source, since)
    return used


def _unlinked(sandbox: Sandbox, scratch: Path) -> int:
    """An overlay has a device number of its own, so the disk is known by its size."""
    held: dict[int, int] = {}
    with contextlib.suppress(OSError):  # The sandbox has just ended.
        size = os.statvfs(scratch).f_blocks
        # A process whose first thread has exited shows its files only under the others.
        for link in _links((sandbox.built.cgroup.path / "cgroup.threads").read_text().split()):
            with contextlib.suppress(OSError):
                if not (found := os.stat(link)).st_nlink and os.statvfs(link).f_blocks == size:
                    held[found.st_ino] = found.st_blocks * 512
    return sum(held.values())


def _links(threads: list[str]) -> Iterator[str]:
    """To each file that these threads have open or mapped."""
    for folder in (f"/proc/{tid}/{kind}" for tid in threads for kind in ("fd", "map_files")):
        with contextlib.suppress(OSError):
            yield from (f"{folder}/{name}" for name in os.listdir(folder))


def _changed(folder: str, since: float) -> int:
    argv = ["/usr/bin/find", folder, "-xdev", "-newerct", f"@{since}", "-printf", "%i %b\n"]
    files = set(subprocess.run(argv, capture_output=True, check=False).stdout.splitlines())
    return sum(int(file.split()[1]) for file in files) * 512
