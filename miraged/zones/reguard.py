"""Puts back a guard that the host knocked off.

When a program on the host replaces a file by renaming, as git does its configuration, the kernel
drops every mount on the old file, in every namespace. The agent may get at the new file before
the guard is back, so each such moment is reported.
"""

import asyncio
import contextlib
import select
from collections.abc import Callable
from pathlib import Path

from miraged.kernel import linux, mountinfo, visit
from miraged.text import text


class Reguard:
    def __init__(
        self, init_pid: int, init: int, expected: list[bytes], tell: Callable[[str], None]
    ) -> None:
        """An empty `expected` is filled in from the zone as it is now."""
        self._init = init
        self._tell = tell
        self._table = open(f"/proc/{init_pid}/mountinfo", "rb", buffering=0)  # noqa: SIM115
        self._poll = select.epoll()
        self._poll.register(self._table, select.EPOLLPRI | select.EPOLLET)
        expected[:] = expected or map(mountinfo.escape, self._present())
        self._expected = set(map(mountinfo.unescape, expected))
        asyncio.get_running_loop().add_reader(self._poll.fileno(), self.check)

    def check(self) -> None:
        self._poll.poll(0)
        if missing := self._expected - self._present():
            with contextlib.suppress(OSError):  # The zone is gone.
                visit.among_mounts(self._init, lambda: _restore(sorted(missing)))
            for point in missing & self._present():
                self._tell(text(bytes(point)))

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._poll.fileno())
        self._poll.close()
        self._table.close()

    def _present(self) -> set[Path]:
        self._table.seek(0)
        return {it.target for it in mountinfo.parse(self._table.readall()) if not it.writable}


def _restore(points: list[Path]) -> None:
    for path in map(str, points):
        with contextlib.suppress(OSError):  # The file is gone.
            linux.attach_mount(linux.clone_mount(path, linux.MS_RDONLY), path)
