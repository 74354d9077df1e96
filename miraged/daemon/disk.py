"""Finds the sandboxes that filled the state folder's disk."""

import asyncio
import contextlib
import itertools
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from miraged.daemon.reserve import Reserve
from miraged.daemon.sandbox import Sandbox
from miraged.evidence import clock
from miraged.folders import disk_usage

_PATIENCE = 5
_MOST_LINKS = 200_000


async def find_hogs(sandboxes: list[Sandbox], reserve: Reserve) -> dict[Sandbox, int]:
    """Each sandbox whose files explain most of the room that has gone since it started."""
    own = [box for box in sandboxes if box.free_at_start]
    try:
        async with asyncio.timeout(_PATIENCE):  # A sandbox can make the search as long as it likes.
            sizes = await asyncio.to_thread(lambda: list(map(_used_by, own)))
    except TimeoutError:
        return {}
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
        threads = (sandbox.built.cgroup.path / "cgroup.threads").read_text().split()
        for link in itertools.islice(_links(threads), _MOST_LINKS):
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
