"""Keeps room for the evidence. When the disk runs low, runs stop before a record is lost."""

import contextlib
import errno
import os
from pathlib import Path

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
