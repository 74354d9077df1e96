"""When the supervisor reads the kernel's ring."""

import asyncio

from miraged.kernel.enforcer import Enforcer

REST = 0.01


class Listening:
    """Rests after a batch with no denial, since to wake for each exec and exit slows a build."""

    def __init__(self, enforcer: Enforcer) -> None:
        self._enforcer = enforcer
        self._loop = asyncio.get_running_loop()
        self._resting: asyncio.TimerHandle | None = None
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._enforcer.ring_fd)
        if self._resting:
            self._resting.cancel()

    def _listen(self) -> None:
        self._loop.add_reader(self._enforcer.ring_fd, self._read)

    def _read(self) -> None:
        if not self._enforcer.drain():
            self._loop.remove_reader(self._enforcer.ring_fd)
            self._resting = self._loop.call_later(REST, self._listen)
