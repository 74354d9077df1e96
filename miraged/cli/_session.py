"""One command in a sandbox, from the caller's side. It goes on if the daemon goes away."""

import contextlib
import os
import select
import socket
from pathlib import Path

from miraged import client, control, relay
from miraged.cli._narrator import Narrator
from miraged.errors import MiragedError, describe
from miraged.wire import Channel
from miraged.zones.messages import Exited, Failed, Program, Streams

_RECONNECT_SECONDS = 0.5


class Session:
    def __init__(self, state_dir: Path, daemon: client.Client, sandbox: str) -> None:
        self.narrator = Narrator()
        self._state_dir = state_dir
        self._sandbox = sandbox
        self._transient = daemon.hello.transient
        self._daemon: client.Client | None = daemon
        daemon.on_notice = self.narrator.hear

    def execute(self, program: Program) -> int:
        program.terminal, program.own_stderr = relay.terminal(), relay.own_stderr()
        if program.terminal:
            program.env = {b"TERM": os.environb.get(b"TERM", b"xterm"), **program.env}
        ours, theirs = socket.socketpair()
        command = Channel(ours, Streams | Exited | Failed)
        pipes = relay.Relay(command, has_terminal=program.terminal is not None)
        pipes.forward_signals()
        with theirs:
            self.call(control.Execute(self._sandbox, program), theirs.fileno())
        message, streams = self._next(command)
        if isinstance(message, Streams):
            with pipes.joined(streams), self.narrator.sharing(raw=program.terminal is not None):
                message, _ = self._next(command)
        if pipes.error:
            raise MiragedError(f"the command's output was cut short: {describe(pipes.error)}")
        if isinstance(message, Failed):
            self.narrator.say(message.message)
        return message.code

    def call(self, request: control.Request, *fds: int) -> None:
        if self._daemon:
            with contextlib.suppress(client.DaemonGoneError):
                self._daemon.call(request, control.Done, fds)
                return
        self._reconnect(start=True).call(request, control.Done, fds)

    def close(self) -> None:
        if self._daemon:
            self._daemon.close()

    def _next(self, command: Channel) -> tuple[Exited | Failed, list[int]]:
        while True:
            watched = [command, self._daemon.channel] if self._daemon else [command]
            ready = select.select(watched, [], [], None if self._daemon else _RECONNECT_SECONDS)[0]
            if command in ready:
                try:
                    return command.receive()
                except EOFError:
                    raise MiragedError("the process that waited on the command died") from None
            with contextlib.suppress(MiragedError, OSError):
                self._listen()

    def _listen(self) -> None:
        if not self._daemon:
            # A service's manager restarts it; only a transient daemon is ours to restart.
            self._reconnect(start=self._transient)
            return
        try:
            self._daemon.receive()
        except client.DaemonGoneError:
            self._daemon.channel.close()
            self._daemon = None
            self.narrator.say("the daemon has gone; the sandbox has no network until one is back")

    def _reconnect(self, *, start: bool) -> client.Client:
        self._daemon = client.connect(self._state_dir, start=start)
        self._daemon.on_notice = self.narrator.hear
        self._daemon.call(control.Watch(self._sandbox), control.Done)
        return self._daemon


def run(state_dir: Path, request: control.Create) -> int:
    """Makes a sandbox for the command, and ends it with the command."""
    with contextlib.closing(client.connect(state_dir, start=True)) as daemon:
        created = daemon.call(request, control.Created)
        with contextlib.closing(Session(state_dir, daemon, created.run)) as session:
            session.narrator.say(f"run {created.run} ({created.name})")
            session.narrator.proved(created)
            code = None
            try:
                code = session.execute(Program(request.command))
            finally:
                _finish(session, control.Kill(created.run, code))
    return code


def _finish(session: Session, kill: control.Kill) -> None:
    try:
        session.call(kill)
    except MiragedError:
        if not session.narrator.ended:  # Otherwise something else ended it first.
            raise
    if session.narrator.ended:
        session.narrator.conclude(session.narrator.ended)
