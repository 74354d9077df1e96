"""Obeys the supervisor, until the channel to it closes."""

import asyncio
import socket
from typing import Any

import structlog

from miraged import heap
from miraged.gate import messages
from miraged.gate.dial import Outside
from miraged.gate.proxy import Proxy
from miraged.gate.sandbox import Sandbox
from miraged.policy.model import decode
from miraged.wire import close_all
from miraged.wire_async import AsyncChannel

_log = structlog.get_logger()


class Service:
    def __init__(self, channel: AsyncChannel, outside: Outside) -> None:
        self._channel = channel
        self._outside = outside
        self._sandboxes: dict[int, Sandbox] = {}
        self._proxies: dict[str, Proxy] = {}

    async def obey(self, message: messages.ToGate, fds: list[int]) -> None:
        match message:
            case messages.OpenSandbox():
                opened = Sandbox(self._channel, message, self._outside)
                self._sandboxes[message.sandbox] = opened
                self._assign(opened, message.proxy)
                await opened.open(socket.socket(fileno=fds[0]), socket.socket(fileno=fds[1]))
                self._channel.send(messages.Opened(message.sandbox))
            case messages.ReloadSandbox():
                if sandbox := self._sandboxes.get(message.sandbox):
                    sandbox.reload(decode(message.policy), message.secrets)
                    self._assign(sandbox, message.proxy)
                self._channel.send(messages.Reloaded(message.sandbox))
            case messages.CloseSandbox():
                if sandbox := self._sandboxes.pop(message.sandbox, None):
                    sandbox.close()
                    self._assign(sandbox, "")
                self._channel.send(messages.Closed(message.sandbox))
                heap.give_back()
            case messages.Flush():
                for sandbox in self._sandboxes.values():
                    sandbox.flush()
                self._channel.send(messages.Flushed())
            case messages.ProxyUp() if message.proxy in self._proxies:
                await self._proxies[message.proxy].up(message, fds)
            case messages.ProxyDown() if message.proxy in self._proxies:
                self._proxies[message.proxy].down(message.reason)
            case messages.ProxySockets() if message.proxy in self._proxies:
                zone = self._proxies[message.proxy].current
                if zone and zone.generation == message.generation and not zone.closed:
                    zone.restock([socket.socket(fileno=fd) for fd in fds])
                else:
                    close_all(fds)
            case _:  # About a proxy whose last sandbox has just closed.
                close_all(fds)

    def _assign(self, sandbox: Sandbox, name: str) -> None:
        """Makes the sandbox a member of that proxy, or of none."""
        former, sandbox.proxy = sandbox.proxy, None
        if name:
            sandbox.proxy = self._proxies.setdefault(name, Proxy(self._channel, name))
            sandbox.proxy.members.append(sandbox)
        if former:
            former.members.remove(sandbox)
            if not former.members:
                self._proxies.pop(former.name).down("no sandbox uses it")


def _log_fault(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    error = context.get("exception")
    # uvloop's TLS may write to a connection that has just closed. It then reports that as lost.
    if not (isinstance(error, RuntimeError) and "SSL" in context["message"]):
        _log.error(context["message"], exc_info=error)


async def serve(sock: socket.socket, outside: Outside) -> None:
    """Raises EOFError when the supervisor has gone."""
    asyncio.get_running_loop().set_exception_handler(_log_fault)
    channel = AsyncChannel(sock, messages.ToGate)
    service = Service(channel, outside)
    channel.send(messages.Ready())
    while True:
        await service.obey(*await channel.receive())
