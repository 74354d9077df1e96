"""A TCP connection from a hostile zone: its buffer, its turns, its flow control and its TLS."""

import asyncio
import socket
import ssl
import struct
from collections.abc import Callable
from time import perf_counter
from typing import cast

import structlog

from miraged.gate.clock import CLOCK
from miraged.gate.limits import LINGER_TIME, MAX_UNREAD, SILENCE_TIME
from miraged.gate.tls import Session
from miraged.gate.turns import Turns

_BULK = 16 << 10
_SECONDS_A_BYTE = 1e-9  # About what it costs to read, hash or encrypt, and write one.

_log = structlog.get_logger()


class Stage:
    """What a connection is doing at present. A stage may put another in its place."""

    def __init__(self, connection: "Connection") -> None:
        self.connection = connection
        self.waited = 0  # Seconds; the stage resets it when it gets what it waits for.
        connection.stage = self

    def advance(self) -> bool:
        """Takes what it can from the connection's buffer, and says whether to call it again."""
        raise NotImplementedError

    def tick(self) -> None:
        """Enforces the stage's time limits."""

    def ended(self) -> None:
        """The zone will send no more. May be called again."""
        self.connection.close()

    def blocked(self, blocked: bool) -> None:
        """The zone has fallen behind with its reading, or has caught up."""

    def insecure(self, error: ssl.SSLError) -> None:
        """TLS failed, and the connection is about to close."""

    def announce(self, at_once: bool) -> None:
        """Puts on record what is under way: at once, or if it already was at the last call."""

    def review(self) -> None:
        """The policy has changed."""

    def closed(self) -> None:
        pass


class Connection(asyncio.Protocol):
    stage: Stage
    transport: asyncio.Transport

    def __init__(
        self, peers: set["Connection"], turns: Turns, greet: Callable[["Connection"], None]
    ) -> None:
        self.buffer = b""
        self.eof = False
        self.blocked = False
        self._peers = peers
        self._turns = turns
        self._greet = greet
        self._tls: Session | None = None
        self._engaged = False  # In `pump`, or queued for it.
        self._reading = True
        self._yielding = False
        self._open = self._writable = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._open = self._writable = True
        self._peers.add(self)
        CLOCK.watch(self)
        _Closing(self)
        self._greet(self)

    @property
    def source_port(self) -> int:
        peer = self.transport.get_extra_info("peername")
        return int(peer[1]) if peer else 0

    def data_received(self, data: bytes) -> None:
        if self._tls:
            self._tls.incoming.write(data)
        else:
            self.buffer += data
        self.pump()

    def eof_received(self) -> bool:
        self.eof = True
        self.pump()
        return True

    def pause_writing(self) -> None:
        self.blocked = True
        self.stage.blocked(True)

    def resume_writing(self) -> None:
        self.blocked = False
        self.stage.waited = 0
        self.stage.blocked(self._yielding)
        self.wake()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._open:
            self._open = self._writable = False
            self._peers.discard(self)
            CLOCK.forget(self)
            self.stage.closed()

    def tick(self) -> None:
        self.stage.announce(at_once=False)
        if not self._engaged:  # Time spent waiting for the gate is not held against the zone.
            self.stage.waited += 1
            self.stage.tick()

    def start_tls(self, context: ssl.SSLContext) -> None:
        self._tls = Session(context)
        self._tls.incoming.write(self.buffer)
        self.buffer = b""

    def write(self, data: bytes) -> None:
        # uvloop raises on a broken transport, whose connection_lost is yet to be called.
        if self._writable and not self.transport.is_closing():
            if self._tls:
                data = self._tls.encrypt(data)
            self.transport.write(data)
            if len(data) > _BULK:
                self._pay_for(len(data))

    def _pay_for(self, size: int) -> None:
        """Downloads take turns too."""
        self._turns.left -= size * _SECONDS_A_BYTE
        if self._turns.left <= 0 and not self._yielding:
            self._yielding = True
            self.stage.blocked(True)
            self._turns.wait(self._carry_on)

    def _carry_on(self) -> None:
        self._yielding = False
        self.stage.blocked(self.blocked)

    def close(self) -> None:
        """Ends the connection once the zone has had all that was written."""
        if self._writable:
            self._writable = False
            stage = self.stage
            _Closing(self)
            stage.closed()
            tls, self._tls = self._tls, None
            if self.transport.is_closing():
                return
            if tls:
                self.transport.write(tls.goodbye())
            if self.eof:
                self.transport.close()
            else:
                self.transport.write_eof()
                self.pump()

    def abort(self) -> None:
        """Resets the connection, so that what was cut short cannot pass for whole."""
        if self._open:
            if not self.transport.is_closing():
                sock = self.transport.get_extra_info("socket")
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.transport.abort()
            self.connection_lost(None)

    def wake(self) -> None:
        """The stage can take input again."""
        if self.buffer or self.eof or (self._tls and self._tls.incoming.pending):
            self.pump()

    def pump(self) -> None:
        if not self._engaged:
            self._engaged = True
            self._work()
        elif self._reading:
            self._regulate()

    def _work(self) -> None:
        turns = self._turns
        while self._open:
            if turns.left <= 0:
                turns.wait(self._work)
                break
            began = perf_counter()
            try:
                more = self._step()
            except Exception:  # noqa: BLE001 (one connection's fault must not stop the rest)
                _log.exception("a connection failed")
                self.abort()
                return
            turns.left -= perf_counter() - began
            if not more:
                self._engaged = False
                break
        if self.buffer or self._tls or not self._reading:
            self._regulate()

    def _step(self) -> bool:
        more = self._tls is not None and self._decrypt(self._tls)
        if self.buffer and self.stage.advance() and (self.buffer or self._tls):
            return True
        if self.eof and not more and not (self.buffer and self.blocked):
            self.stage.ended()
        return more

    def _decrypt(self, tls: Session) -> bool:
        if not tls.incoming.pending or len(self.buffer) > MAX_UNREAD:
            return False
        try:
            data = tls.decrypt()
        except ssl.SSLError as error:
            self.stage.insecure(error)
            self.close()
            return False
        if tls.outgoing.pending and not self.transport.is_closing():
            self.transport.write(tls.outgoing.read())
        if not data:
            self.eof |= data is not None
            return False
        self.buffer += data
        return tls.incoming.pending > 0

    def _regulate(self) -> None:
        unread = len(self.buffer) + (self._tls.incoming.pending if self._tls else 0)
        if self._reading != (unread <= MAX_UNREAD) and not self.transport.is_closing():
            self._reading = not self._reading
            if self._reading:
                self.transport.resume_reading()
            else:
                self.transport.pause_reading()


class _Closing(Stage):
    """Discards input for a while: closing with it unread would reset the last reply away."""

    def advance(self) -> bool:
        self.connection.buffer = b""
        return False

    def ended(self) -> None:
        self.connection.transport.close()

    def tick(self) -> None:
        if self.waited > SILENCE_TIME:
            self.connection.abort()
        elif self.waited > LINGER_TIME:
            self.connection.transport.close()


class Listener:
    """A zone's listening socket, and the connections that came from it."""

    def __init__(self, turns: Turns, greet: Callable[[Connection], None]) -> None:
        self.connections: set[Connection] = set()
        self._turns = turns
        self._greet = greet
        self._server: asyncio.Server | None = None

    async def start(self, sock: socket.socket) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            lambda: Connection(self.connections, self._turns, self._accepted),
            sock=sock,
            backlog=socket.SOMAXCONN,
        )

    def close(self) -> None:
        if self._server:
            self._server.close()
            self._server = None
        for connection in list(self.connections):
            connection.abort()

    def _accepted(self, connection: Connection) -> None:
        if self._server:
            self._greet(connection)
        else:
            connection.abort()
