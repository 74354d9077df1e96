"""Answers the control API."""

import asyncio
import contextlib
import os
import socket
import struct

from miraged import control
from miraged.client import socket_path
from miraged.daemon import attaching, rounds
from miraged.daemon.alerting import Alerting
from miraged.daemon.reloading import Reloader
from miraged.daemon.sandbox import Sandbox
from miraged.daemon.supervisor import Supervisor
from miraged.daemon.tasks import background
from miraged.errors import MiragedError, describe
from miraged.text import storable
from miraged.wire import Message, WireError, close_all
from miraged.wire_async import AsyncChannel


class Server:
    """A transient daemon is done once it has no sandbox and no caller."""

    def __init__(
        self, supervisor: Supervisor, alerting: Alerting, done: asyncio.Event, *, transient: bool
    ) -> None:
        self.reloader = Reloader(supervisor)
        self._alerting = alerting
        self.done = done
        self._supervisor = supervisor
        self._transient = transient
        self._callers: dict[AsyncChannel, list[Sandbox]] = {}  # With the sandboxes that each owns.
        self._answering = 0
        self._path = supervisor.host.state_dir / control.SOCKET
        self._path.unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        os.fchmod(self._listener.fileno(), 0o600)
        with socket_path(self._path.parent) as path:
            self._listener.bind(path)
        self._listener.listen(1024)
        asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)
        self._watching = background(self._watch())

    def welcome(self, sock: socket.socket) -> None:
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _ = struct.unpack("3i", credentials)
        if uid != 0:
            sock.close()
            return
        channel = AsyncChannel(sock, control.Request)
        self._callers[channel] = []
        channel.send(control.Hello(control.VERSION, os.getpid(), self._transient))
        background(self._converse(channel, pid))

    async def close(self) -> None:
        """Finishes the answers under way. A later request is hung up on, for the next daemon."""
        self._watching.cancel()
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        if self._supervisor.host.has_state_dir:
            self._path.unlink(missing_ok=True)
        self._listener.close()
        while self._answering:
            await asyncio.sleep(0.01)

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if not self.done.is_set():
                self.welcome(self._listener.accept()[0])

    def _idle(self) -> bool:
        return self._transient and not self._callers and not self._supervisor.sandboxes

    async def _watch(self) -> None:
        while await self._supervisor.changed.wait():
            self._supervisor.changed.clear()
            if self._idle():
                self.done.set()

    async def _converse(self, channel: AsyncChannel, pid: int) -> None:
        try:
            while not self.done.is_set():
                request, fds = await channel.receive()
                self._answering += 1
                try:
                    if not self.done.is_set():
                        channel.send(await self._answer(request, fds, channel, pid))
                except (MiragedError, OSError) as error:
                    channel.send(control.Refused(storable(describe(error))))
                finally:
                    self._answering -= 1
                    close_all(fds)
        except (WireError, EOFError) as error:
            if isinstance(error, WireError):
                channel.send(control.Refused(str(error)))
            for sandbox in () if self.done.is_set() else self._callers[channel]:
                self._supervisor.end(sandbox, "caller_gone")
        finally:
            del self._callers[channel]
            for sandbox in self._supervisor.sandboxes.values():
                sandbox.watchers.discard(channel)
            if self._idle():
                # The caller waits for the end of its connection, which is now the daemon's exit.
                os.dup(channel.sock.fileno())
                self.done.set()
            channel.close()

    async def _answer(
        self, request: control.Request, fds: list[int], channel: AsyncChannel, pid: int
    ) -> Message:
        supervisor = self._supervisor
        if len(fds) != isinstance(request, control.Execute | control.Attach):
            raise MiragedError("the request came with the wrong number of file descriptors")
        match request:
            case control.Create():
                sandbox = await supervisor.create(request, pid)
                if request.owned:
                    sandbox.watchers.add(channel)
                    self._callers[channel].append(sandbox)
                refused = await asyncio.shield(sandbox.ending) if sandbox.ending else None
                return control.Created(sandbox.name, sandbox.saved.run, sandbox.proofs, refused)
            case control.Attach():
                sandbox = await attaching.attach(supervisor, request, fds[0])
                certificate = sandbox.saved.authority.certificate
                return control.Attached(sandbox.name, sandbox.saved.run, certificate)
            case control.Detach(name):
                return await attaching.detach(supervisor, name)
            case control.Execute(name, program):
                supervisor.find(name).execute(program, fds[0])
            case control.Watch(name):
                supervisor.find(name).watch(channel)
            case control.Reload():
                return control.Reloaded(await self.reloader.reload())
            case control.Acknowledge(alert):
                self._alerting.acknowledge(alert, supervisor.running)
                await self._alerting.save()
            case control.List():
                return control.Listing([sandbox.status() for sandbox in supervisor.running])
            case control.Freeze(name, frozen):
                sandbox = supervisor.find(name)
                sandbox.refuse_if_observed()
                await (sandbox.freeze if frozen else sandbox.thaw)("operator")
            case control.Kill(name, exit_code):
                sandbox = supervisor.find(name, ending=True)
                sandbox.refuse_if_observed()
                cause = "killed" if exit_code is None else "exited"
                ended = await supervisor.end(sandbox, cause, exit_code)
                if channel not in sandbox.watchers:
                    channel.send(ended)
            case control.Flush():
                await self._flush()
            case control.Sync():
                await self._sync()
        return control.Done()

    async def _flush(self) -> None:
        await self._supervisor.host.gate.flush()
        rounds.settle(self._supervisor)

    async def _sync(self) -> None:
        host = self._supervisor.host
        await self._flush()
        await self._alerting.save()
        await host.recorder.checkpoint()
        with contextlib.suppress(MiragedError):  # `verify` says how far witnesses vouch.
            await host.recorder.witnessing.cosigned()
