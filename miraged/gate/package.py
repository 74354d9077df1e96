"""The path of a package: through the proxy zone, with each block checked before it is released.

Whatever the proxy does, the workload gets upstream's bytes: after a fault or a lie, the gate
fetches the rest itself.
"""

import asyncio
import hashlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import structlog

from miraged.evidence.records import Http
from miraged.gate.blocks import Blocks, Marks
from miraged.gate.clock import CLOCK
from miraged.gate.digests import Entry
from miraged.gate.flow import CHANGED, FailureError, Receiver, Stream
from miraged.gate.grant import Grant
from miraged.gate.http import UNSIZED, Reply
from miraged.gate.limits import BLOCK, MAX_PROXY_REQUESTS, PROXY_TIME
from miraged.gate.proxy import ProxyZone
from miraged.gate.rebuild import Order
from miraged.gate.trip import Trip

if TYPE_CHECKING:
    from miraged.gate.sandbox import Sandbox

_log = structlog.get_logger()


class _NotServedError(FailureError):
    """The proxy answered, with something other than 200."""


class _Patience:
    """Gives up on a proxy that takes too long over a block, be it silent or dripping."""

    def __init__(self, zone: ProxyZone, stream: Stream, excused: Callable[[], bool]) -> None:
        self.waited = 0
        self._zone, self._stream, self._excused = zone, stream, excused

    def __enter__(self) -> Self:
        CLOCK.watch(self)
        return self

    def __exit__(self, *_: object) -> None:
        CLOCK.forget(self)

    def tick(self) -> None:
        self.waited = 0 if self._excused() else self.waited + 1
        if self.waited > PROXY_TIME:
            self._stream.fail(FailureError(f"it stalled for {PROXY_TIME} seconds"))
            self._zone.stalled()


class Package:
    """A Source."""

    def __init__(self, sandbox: "Sandbox", order: Order, receiver: Receiver, record: Http) -> None:
        self._sandbox = sandbox
        self._order = order
        self._receiver = receiver
        self._record = record
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._started = self._cancelled = False
        self._grant: Grant | None = None
        self._released = 0  # Blocks.
        self._marks: Marks | None = None  # By which they were released.
        self._length = UNSIZED  # What the workload has been told.
        self._trip: Trip | None = None

    def begin(self) -> None:
        self._task = asyncio.create_task(self._run())

    def hold(self, held: bool) -> None:
        if held:
            self._flowing.clear()
        else:
            self._flowing.set()

    def cancel(self) -> None:
        self._cancelled = True
        self._task.cancel()
        self._stop_fetching()  # At once, so that it is on record before its sandbox closes.

    def _stop_fetching(self) -> None:
        if self._grant:
            self._grant.revoke()
        if self._trip:
            self._trip.cancel()

    async def _run(self) -> None:
        try:
            if not await self._by_proxy():
                await self._direct()
        except FailureError as failure:
            self._fail(failure)
        except Exception:  # noqa: BLE001 (or the workload would wait for ever)
            _log.exception("a package failed")
            self._fail(FailureError("the gate failed"))
        finally:
            self._stop_fetching()

    def _fail(self, failure: FailureError) -> None:
        if not self._cancelled:
            self._receiver.fail(failure)

    async def _by_proxy(self) -> bool:
        if not self._sandbox.proxy or self._order.secret:
            return False
        try:
            zone = await self._sandbox.proxy.zone()
            if zone.asking.total() >= MAX_PROXY_REQUESTS:
                return False
            key = self._key()
            if not await self._from_cache(zone, key):
                await self._under_grant(zone, key)
        except FailureError as failure:
            if not (self._grant and self._grant.diverted):
                record = self._record
                fault = Http(zone="proxy", verdict="allow", method="GET", url=record.url)
                fault.rule, fault.error = record.rule, f"proxy fault: {failure}"
                self._sandbox.reporter.add(fault)
            return False
        return True

    def _key(self) -> bytes:
        """All that decides upstream's answer. A group's members may pin a name differently."""
        url, block = str(self._order.url).encode(), self._order.block
        return hashlib.sha256(self._sandbox.pins + url + block).digest()

    async def _from_cache(self, zone: ProxyZone, key: bytes) -> bool:
        if not (entry := zone.table.get(key)):
            return False
        self._record.route = "cache"
        try:
            await self._check(zone, key, entry, Stream())
        except FailureError as failure:
            zone.table.drop(key)
            if isinstance(failure, _NotServedError):  # It has been evicted.
                return False
            raise
        return True

    async def _under_grant(self, zone: ProxyZone, key: bytes) -> None:
        self._record.route = "proxy"
        stream = Stream()
        self._grant = grant = Grant(self._sandbox, self._order, zone.table.new_name(), stream)
        zone.grants[grant.entry.name] = grant
        try:
            await self._check(zone, key, grant.entry, stream)
        finally:
            zone.grants.pop(grant.entry.name, None)
            if not grant.diverted:
                grant.revoke()

    async def _check(self, zone: ProxyZone, key: bytes, entry: Entry, stream: Stream) -> None:
        """Asks the proxy, and releases what matches the entry."""
        blocks, framed, done = Blocks(), False, False
        self._marks = entry.marks
        with zone.asked(entry.name, stream), _Patience(zone, stream, self._held_up) as patience:
            while not done:
                reply, data, done = await stream.read()
                if reply:
                    if reply.status != 200:
                        raise _NotServedError(f"it answered {reply.status}")
                    framed = reply.chunked or reply.length != UNSIZED
                for block, last in blocks.feed(data, done):
                    if not entry.marks.match(self._released, block, last):
                        if last and self._may_be_cut_short(entry, block, framed):
                            raise FailureError("its reply ended early")
                        self._accuse(zone, entry, block)
                        raise FailureError("it altered the content")
                    if last and self._grant:
                        zone.delivered(key, entry)
                    patience.waited = 0
                    whole = entry.sha256 if last else b""
                    await self._release(Reply(200, entry.head, entry.size), block, whole)

    def _held_up(self) -> bool:
        """By the workload or by upstream, and so not by the proxy."""
        return not self._flowing.is_set() or bool(self._grant and self._grant.awaits_upstream)

    def _may_be_cut_short(self, entry: Entry, block: bytes, framed: bool) -> bool:
        """An honest proxy can end early: if its own fetch broke off, or by crashing in a reply
        that only its close would end."""
        if self._grant and self._grant.used and not entry.sha256:
            return True
        return not framed and self._released * BLOCK + len(block) < entry.size

    def _accuse(self, zone: ProxyZone, entry: Entry, block: bytes) -> None:
        figures: dict[str, str | int] = {
            "block": self._released,
            "expected_sha256": entry.sha256.hex(),
            "block_sha256": hashlib.sha256(block).hexdigest(),
        }
        if len(zone.members) == 1:  # The alert goes into the log of every member of a group.
            figures["url"] = self._record.url
        zone.lied("proxy.altered_content", figures)

    async def _direct(self) -> None:
        """Goes on from where the proxy stopped, if upstream still has the same beginning."""
        if not (stream := self._grant and self._grant.diverted):
            self._record.route = "direct"
            stream = Stream()
            stream.source = self._trip = self._sandbox.trip(self._order, stream)
            self._trip.begin()
        reply, data, done = await stream.read()
        assert reply
        blocks, digest, number = Blocks(), hashlib.sha256(), 0
        while True:
            if reply.status != 200 and not self._released:
                await self._pass(reply, data, done)
            else:
                digest.update(data)
                for block, last in blocks.feed(data, done):
                    if number == self._released:
                        await self._release(reply, block, digest.digest() if last else b"")
                    elif not (self._marks and self._marks.match(number, block, last)):
                        raise FailureError(CHANGED)
                    number += 1
            if done:
                return
            _, data, done = await stream.read()

    async def _release(self, reply: Reply, block: bytes, sha256: bytes) -> None:
        """The digest of the whole comes with the last block, and with no other."""
        last = bool(sha256)
        if not self._started:
            self._length = reply.length
        unsent = self._length - self._released * BLOCK - len(block)
        if self._length != UNSIZED and (unsent != 0 if last else unsent <= 0):
            raise FailureError(CHANGED)
        self._released += 1
        self._record.sha256 = sha256.hex()
        await self._pass(reply, block, last)

    async def _pass(self, reply: Reply, data: bytes, done: bool) -> None:
        await self._flowing.wait()
        if self._cancelled:
            raise asyncio.CancelledError
        first, self._started = not self._started, True
        self._receiver.deliver(reply if first else None, data, done)
