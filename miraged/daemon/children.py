"""Starts the daemon's other processes, each with one channel to the supervisor."""

import asyncio
from typing import Any

from miraged.daemon import head_start
from miraged.wire_async import AsyncChannel


class Child:
    """`python -m module FD`. It starts as root, and ends when its channel closes."""

    def __init__(self, module: str, expected: Any) -> None:
        self._process, ours = head_start.spawn(module)
        self.pid = self._process.pid
        self.channel = AsyncChannel(ours, expected)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    async def stop(self) -> None:
        self.channel.close()
        if self.alive:
            self._process.kill()
            await asyncio.to_thread(self._process.wait)
