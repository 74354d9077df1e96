"""Deletes what zones wrote. That can take seconds, and no caller need wait for it."""

import asyncio
import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from miraged import folders

FOLDER = "trash"

_PLENTY = 1 << 30  # With less free than this, the next run may need the room at once.
_worker = ThreadPoolExecutor(2)  # Of its own, so that a backlog holds up no other work.
_deleting: set[asyncio.Future[None]] = set()


async def discard(state_dir: Path, folder: Path) -> None:
    """Its name is free when this returns."""
    with contextlib.suppress(OSError):
        folder.rmdir()
        return
    with contextlib.suppress(OSError):
        if shutil.disk_usage(folder).free > _PLENTY:
            (state_dir / FOLDER).mkdir(0o700, exist_ok=True)
            _delete_later(folder.rename(state_dir / FOLDER / os.urandom(8).hex()))
            return
    await asyncio.to_thread(folders.delete, folder)


def resume(state_dir: Path) -> None:
    """Takes up what an earlier daemon did not finish."""
    for folder in state_dir.glob(f"{FOLDER}/*"):
        _delete_later(folder)


async def finish() -> None:
    await asyncio.gather(*_deleting)


def _delete_later(folder: Path) -> None:
    _deleting.add(work := asyncio.wrap_future(_worker.submit(folders.delete, folder)))
    work.add_done_callback(_deleting.discard)
