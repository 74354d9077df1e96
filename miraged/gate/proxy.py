"""The gate's dealings with a proxy zone: asking it for packages, and judging what it asks for.

A proxy knows a package only by a name that the gate made up, and each name is fetched from
upstream once. So no text of an agent's reaches the proxy, and a name has just one right content.
"""

import asyncio
import re
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from miraged.addresses import GATE_URL, ZONE_V4
from miraged.detect.sharing import SharedCache
from miraged.errors import describe
from miraged.evidence.records import Http
from miraged.gate.client import Fetch, Link, Pool
from miraged.gate.connection import Connection, Listener
from miraged.gate.dial import connected
from miraged.gate.digests import Entry, Table
from miraged.gate.flow import FailureError, Stream
from miraged.gate.grant import Grant
from miraged.gate.http import Fields
from miraged.gate.limits import MAX_PROXY_CONNECTIONS, PROXY_TIME
from miraged.gate.messages import NeedProxy, NeedSockets, ProxyLied, ProxyStalled, ProxyUp
from miraged.gate.server import Server
from miraged.gate.turns import Turns
from miraged.policy.normal import MalformedError
from miraged.text import text
from miraged.wire import close_all
from miraged.wire_async import AsyncChannel

if TYPE_CHECKING:
    from miraged.gate.sandbox import Sandbox

HOST = "packages.miraged.invalid"
# To apt-cacher-ng, .deb marks a file that never changes.
_REQUEST = f"GET http://{HOST}/%s.deb HTTP/1.1\r\nHost: {HOST}\r\nAccept-Encoding: identity\r\n\r\n"
_NAMED = re.compile(rf"(?:http://{re.escape(HOST)}(?::80)?)?/([0-9a-f]+)\.deb".encode())
# Unless told not to, Squid asks its parent about the parent itself.
_PEER_TALK = f"{GATE_URL}/squid-internal-".encode()
_MOST_SETTLED = 1024


class Proxy:
    """One sandbox's proxy, or a group's, through all its replacements."""

    def __init__(self, channel: AsyncChannel, name: str) -> None:
        self.channel = channel
        self.name = name
        self.members: list[Sandbox] = []
        self.asked_for = SharedCache()
        self.current: ProxyZone | None = None
        self._starting: asyncio.Event | None = None
        self._ever_wanted = False
        self._why_down = ""

    def warm(self) -> None:
        """An index is fetched before its packages, which gives the first proxy time to start."""
        if not self._ever_wanted:
            self._want()

    def _want(self) -> asyncio.Event:
        if not self._starting:
            self._starting, self._ever_wanted = asyncio.Event(), True
            self.channel.send(NeedProxy(self.name))
        return self._starting

    async def zone(self) -> "ProxyZone":
        if not self.current:
            try:
                await asyncio.wait_for(self._want().wait(), PROXY_TIME)
            except TimeoutError:
                raise FailureError(f"it did not start in {PROXY_TIME} seconds") from None
        if not self.current or self.current.closed:
            raise FailureError(f"it is down: {self._why_down or 'being replaced'}")
        return self.current

    async def up(self, message: ProxyUp, fds: list[int]) -> None:
        if self.current and self.current.generation == message.generation:
            close_all(fds)
            return
        if self.current:
            self.current.close()
        zone = ProxyZone(self, message, Table(fds[1]))
        await zone.listener.start(socket.socket(fileno=fds[0]))
        self._settle(zone, "")

    def down(self, reason: str) -> None:
        if self.current:
            self.current.close()
        self._settle(None, reason)

    def _settle(self, zone: "ProxyZone | None", why_down: str) -> None:
        self.current, self._why_down = zone, why_down
        if self._starting:
            self._starting.set()
            self._starting = None


class ProxyZone:
    """One running proxy."""

    def __init__(self, proxy: Proxy, message: ProxyUp, table: Table) -> None:
        self.generation = message.generation
        self.members = proxy.members
        self.table = table
        self.closed = False
        self.grants: dict[str, Grant] = {}
        self.asking: Counter[str] = Counter()
        # Names that went through without a hitch, and that nobody has asked for since.
        self.settled: dict[str, None] = {}
        self.listener = Listener(Turns(proxy.channel), self._greet)
        self._proxy = proxy
        self._port = message.port
        self._pool = Pool(self._connect)
        self._sockets: list[socket.socket] = []
        self._restocked: asyncio.Event | None = None

    @contextmanager
    def asked(self, name: str, stream: Stream) -> Iterator[None]:
        """The proxy's reply goes to `stream`."""
        self.settled.pop(name, None)
        self.asking[name] += 1
        stream.source = fetch = Fetch(self._pool, "GET", stream)
        fetch.start(("http", ZONE_V4, self._port, b""), (_REQUEST % name).encode())
        try:
            yield
        finally:
            fetch.cancel()
            self.asking[name] -= 1
            if not self.asking[name]:
                del self.asking[name]

    def delivered(self, key: bytes, entry: Entry) -> None:
        self.table.put(key, entry)
        self.settled[entry.name] = None
        if len(self.settled) > _MOST_SETTLED:
            del self.settled[next(iter(self.settled))]

    def lied(self, rule: str, figures: dict[str, str | int]) -> None:
        self._dismiss(ProxyLied(self._proxy.name, self.generation, rule, figures))

    def stalled(self) -> None:
        self._dismiss(ProxyStalled(self._proxy.name, self.generation))

    def _dismiss(self, why: ProxyLied | ProxyStalled) -> None:
        """From here on the gate neither asks this proxy nor hears it."""
        if not self.closed:
            for member in self.members:
                member.reporter.send()
            self._proxy.channel.send(why)
            self.close()

    def restock(self, sockets: list[socket.socket]) -> None:
        self._sockets += sockets
        if self._restocked:
            self._restocked.set()
            self._restocked = None

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.listener.close()
            self._pool.close()
            self.table.close()
            while self._sockets:
                self._sockets.pop().close()
            self.restock([])

    async def _connect(self, link: Link) -> None:
        """Only the supervisor can make a socket in the proxy's gateway namespace."""
        while not self._sockets:
            if self.closed:
                raise FailureError("it is down")
            if not self._restocked:
                self._restocked = asyncio.Event()
                self._proxy.channel.send(NeedSockets(self._proxy.name, self.generation))
            await self._restocked.wait()
        try:
            sock = await connected(self._sockets.pop(), ZONE_V4, self._port)
            await asyncio.get_running_loop().create_connection(lambda: link, sock=sock)
        except OSError as error:
            raise FailureError(f"cannot connect: {describe(error)}") from None

    def _greet(self, connection: Connection) -> None:
        if len(self.listener.connections) > MAX_PROXY_CONNECTIONS:
            record = Http(zone="proxy", verdict="deny", method="", url="")
            record.reason = "too_many_connections"
            for member in self.members:
                member.reporter.deny(record)
            connection.abort()
        else:
            _Requests(connection, self)


class _Requests(Server):
    """What the proxy asks of the gate. Its headers and body are never looked at."""

    def __init__(self, connection: Connection, zone: ProxyZone) -> None:
        super().__init__(connection)
        self._zone = zone

    def handle(self, target: bytes, fields: Fields) -> None:
        zone, method = self._zone, self.method
        named = _NAMED.fullmatch(target) if method in ("GET", "HEAD") else None
        name = named[1].decode() if named else ""
        grant = zone.grants.get(name)
        if grant and not grant.used and method == "GET":
            grant.use(self)
        elif not grant and name in zone.asking:
            self.answer(404, "gone", "not in the cache, so the gate will ask under a new name")
        elif zone.table.issued(name) and name not in zone.settled:
            self._deny(method, text(target), "grant_spent", lie=False)  # A retry, or too late.
        else:
            self._deny(method, text(target), "no_grant", lie=not target.startswith(_PEER_TALK))

    def refused(self, error: MalformedError, line: bytes, status: int) -> None:
        # A proxy that crashes or is frozen leaves a request unfinished.
        method, _, target = line.partition(b" ")
        lie = error.reason not in ("cut_short", "too_slow")
        self._report(text(method), text(target), error.reason, status, lie)

    def _deny(self, method: str, url: str, reason: str, lie: bool) -> None:
        self.answer(403, "denied", f"denied: a proxy may fetch only under a grant ({reason}).")
        self._report(method, url, reason, 403, lie)

    def _report(self, method: str, url: str, reason: str, status: int, lie: bool) -> None:
        record = Http(zone="proxy", verdict="deny", reason=reason, method=method, url=url)
        record.status, record.quiet = status, not lie
        for member in self._zone.members:
            member.reporter.deny(record)
        if lie:
            self._zone.lied("proxy.unasked_fetch", {"method": method, "url": url})
