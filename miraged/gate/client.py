"""HTTP to upstream or to a proxy: one request at a time on each connection, which is reused."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic, thread_time
from typing import cast

import msgspec

from miraged.errors import describe
from miraged.gate import http
from miraged.gate.clock import CLOCK
from miraged.gate.dial import Outbound
from miraged.gate.flow import FailureError, Receiver, revoked
from miraged.gate.http import END, UNSIZED, Chunks, Reply
from miraged.gate.limits import MAX_CONNECTIONS, MAX_INTERIM, MAX_REPLY_HEAD, POOL_TIME, TURN
from miraged.policy.normal import MalformedError

# A scheme, a host, a port, and the credential (if any) that the connection has carried.
Place = tuple[str, str, int, bytes]

_CHEAP = 16 << 10  # However they are chunked, so few bytes take far less than a turn.


class Link(Outbound):
    transport: asyncio.Transport

    def __init__(self, pool: "Pool", place: Place) -> None:
        self.place = place
        self.fetch: Fetch | None = None
        self.idle = 0
        self.heard = False  # Whether any of this request's reply has come.
        self.held = False
        self.full = False
        self.interim = 0
        self._resting = False
        self._reading = True
        self._pool = pool
        self._reply: Reply | None = None
        self._buffer = b""
        self._unread = 0
        self._chunks: Chunks | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if not (fetch := self.fetch):
            self.close()
            return
        self.heard = True
        first = None
        try:
            if not (reply := self._reply):
                first, data = self._read_head(self._buffer + data, fetch.method)
                if not (reply := first):
                    return
            if chunks := self._chunks:
                data = self._timed(chunks, data) if len(data) > _CHEAP else chunks.feed(data)
                done, clean = chunks.done, not chunks.overrun
            elif self._unread == UNSIZED:
                done = clean = False
            else:
                done, clean = len(data) >= self._unread, len(data) <= self._unread
                data = data[: self._unread]
                self._unread -= len(data)
        except MalformedError as error:
            self.close()
            fetch.broke(str(error), retry=False)
            return
        if done:
            fetch.link = self.fetch = self._reply = self._chunks = None
            if clean and reply.reusable and fetch.all_sent:
                self._pool.keep(self)
            else:
                self.close()
        fetch.deliver(first, data, done)

    def _read_head(self, data: bytes, method: str) -> tuple[Reply | None, bytes]:
        while (end := data.find(END, 0, MAX_REPLY_HEAD)) >= 0:
            reply, data = http.parse_reply(data[:end]), data[end + 4 :]
            if reply.status >= 200:
                self._reply, self._buffer = reply, b""
                if method == "HEAD" or reply.status in (204, 304):
                    self._unread = 0
                else:
                    self._unread = reply.length
                    self._chunks = Chunks() if reply.chunked else None
                return reply, data
            self.interim += 1
            if self.interim > MAX_INTERIM:
                raise MalformedError("bad_reply", f"it sent over {MAX_INTERIM} interim replies")
        if len(data) >= MAX_REPLY_HEAD:
            raise MalformedError("bad_reply", f"the reply's head is over {MAX_REPLY_HEAD} bytes")
        self._buffer = data
        return None, b""

    def connection_lost(self, exc: Exception | None) -> None:
        fetch, self.fetch = self.fetch, None
        self._pool.forget(self)
        if not fetch:
            return
        fetch.link = None
        if self._reply and self._unread == UNSIZED and not self._chunks and not exc:
            fetch.deliver(None, b"", True)
        else:
            fetch.broke(describe(exc) if exc else "it closed the connection early", not self.heard)

    def pause_writing(self) -> None:
        self.full = True

    def resume_writing(self) -> None:
        self.full = False
        if self.fetch and self.fetch.on_room:
            self.fetch.on_room()

    def hold(self, held: bool) -> None:
        if held != self.held:
            self.held = held
            self._read_if_free()

    def _timed(self, chunks: Chunks, data: bytes) -> bytes:
        """A reply in tiny chunks is costly to read, and must leave time for everyone else."""
        began = thread_time()
        data = chunks.feed(data)
        if (spent := thread_time() - began) > TURN and not self._resting:
            self._resting = True
            self._read_if_free()
            asyncio.get_running_loop().call_later(self._pool.owe(spent), self._rested)
        return data

    def _rested(self) -> None:
        self._resting = False
        self._read_if_free()

    def _read_if_free(self) -> None:
        reading = not (self.held or self._resting)
        if reading != self._reading and not self.transport.is_closing():
            self._reading = reading
            (self.transport.resume_reading if reading else self.transport.pause_reading)()

    def close(self) -> None:
        if self.fetch:
            self.fetch.link = None
            self.fetch = None
        self._pool.forget(self)
        self.transport.abort()


class Pool:
    """Idle connections. A pool serves one sandbox or one proxy, so none passes between two."""

    def __init__(self, connect: Callable[[Link], Awaitable[object]]) -> None:
        self._connect = connect
        self._idle: dict[Place, list[Link]] = {}
        self._links: set[Link] = set()
        self._even_at = 0.0

    def owe(self, spent: float) -> float:
        """How long to wait, so that all of a pool's costly replies get half the time at most."""
        self._even_at = max(self._even_at, monotonic()) + 2 * spent
        return self._even_at - monotonic()

    def take(self, place: Place) -> Link | None:
        links = self._idle.get(place)
        while links:
            if not (link := links.pop()).transport.is_closing():
                return link
        return None

    async def open(self, place: Place) -> Link:
        """Raises FailureError."""
        link = Link(self, place)
        await self._connect(link)
        if link.transport.is_closing():
            raise FailureError("it closed the connection at once")
        self._links.add(link)
        CLOCK.watch(self)
        return link

    def keep(self, link: Link) -> None:
        if len(self._links) > 2 * MAX_CONNECTIONS:
            link.close()
            return
        if link.held:
            link.hold(False)
        link.idle = 0
        self._idle.setdefault(link.place, []).append(link)

    def forget(self, link: Link) -> None:
        self._links.discard(link)
        if link in (links := self._idle.get(link.place, [])):
            links.remove(link)

    def tick(self) -> None:
        self._idle = {place: links for place, links in self._idle.items() if links}
        for link in [link for links in self._idle.values() for link in links]:
            link.idle += 1
            if link.idle >= POOL_TIME:
                link.close()
        if not self._links:
            CLOCK.forget(self)

    def review(self, permits: Callable[[Link], bool]) -> None:
        """Keeps only connections that are in use, and still permitted."""
        for link in list(self._links):
            if not (fetch := link.fetch) or not permits(link):
                link.close()
                if fetch:
                    fetch.fail(revoked())

    def close(self) -> None:
        """Requests in progress fail."""
        for link in list(self._links):
            link.transport.abort()


class Fetch(msgspec.Struct, eq=False):
    """One request, and the Source of its reply. A struct, as one is made for every request."""

    pool: Pool
    method: str
    receiver: Receiver
    link: Link | None = None
    all_sent: bool = True
    on_room: Callable[[], None] | None = None  # Called when more of the body may be sent.
    _place: Place = ("", "", 0, b"")
    _request: bytes = b""
    _held: bool = False
    _reused: bool = False
    _resent: bool = False
    _opening: asyncio.Task[None] | None = None

    def start(self, place: Place, request: bytes) -> None:
        self._place, self._request = place, request
        link = self.pool.take(place)
        self._reused = link is not None
        if link:
            self._send(link)
        else:
            self._reconnect()

    @property
    def has_room(self) -> bool:
        return self.link is not None and not self.link.full

    def send(self, data: bytes) -> None:
        """More of the request's body."""
        if self.link and not self.link.transport.is_closing():
            self.link.transport.write(data)

    def deliver(self, reply: Reply | None, data: bytes, done: bool) -> None:
        self.receiver.deliver(reply, data, done)

    def fail(self, failure: FailureError) -> None:
        self.receiver.fail(failure)

    def broke(self, message: str, retry: bool) -> None:
        # A server may close an idle connection just as a request is sent on it.
        if retry and self._reused and self.method in ("GET", "HEAD") and not self.on_room:
            self._reused, self._resent = False, True
            self._reconnect()
        else:
            self.fail(FailureError(message))

    def hold(self, held: bool) -> None:
        self._held = held
        if self.link:
            self.link.hold(held)

    def cancel(self) -> None:
        if self._opening:
            self._opening.cancel()
        if self.link:
            self.link.close()

    def _reconnect(self) -> None:
        self._opening = asyncio.create_task(self._open())

    async def _open(self) -> None:
        try:
            link = await self.pool.open(self._place)
        except FailureError as failure:
            self._opening = None
            # What has been sent once cannot go on record as denied.
            self.fail(FailureError(str(failure)) if self._resent else failure)
        else:
            self._opening = None
            self._send(link)
            if self.on_room:
                self.on_room()

    def _send(self, link: Link) -> None:
        self.link, link.fetch, link.heard, link.interim = link, self, False, 0
        link.transport.write(self._request)
        if self._held:
            link.hold(True)
