"""A proxy's leave to fetch one package, once. Upstream gets the gate's request, not the proxy's."""

import hashlib
from email.utils import formatdate
from typing import TYPE_CHECKING

from miraged.evidence.records import Http
from miraged.gate import http
from miraged.gate.blocks import Blocks
from miraged.gate.digests import Entry
from miraged.gate.flow import FailureError, Stream
from miraged.gate.http import Reply
from miraged.gate.rebuild import Order
from miraged.gate.server import Server

if TYPE_CHECKING:
    from miraged.gate.sandbox import Sandbox

# The proxy learns nothing of the package but its bytes, and has no cause to revalidate or recode.
_FOR_THE_PROXY = (
    b"200 OK\r\nDate: %b\r\nContent-Type: application/octet-stream\r\n"
    b"Last-Modified: Sat, 01 Jan 2000 00:00:00 GMT\r\n"
    b"Cache-Control: public, max-age=31536000, immutable, no-transform"
)
# These would be stale on the next day, or pass from one member of a group to another.
_NOT_KEPT = b"date|age|expires|set-cookie"


class Grant:
    """The Receiver of upstream's reply and the Source of the proxy's copy. It fills in `entry`."""

    def __init__(self, sandbox: "Sandbox", order: Order, name: str, waiting: Stream) -> None:
        self.entry = Entry(name)
        self.used = False
        self.held = False  # The proxy is not reading.
        self.diverted: Stream | None = None  # Upstream's answer, if that was not the package.
        self._reporter = sandbox.reporter
        self._waiting = waiting  # Where the workload's request waits for the proxy.
        self._blocks = Blocks()
        self._hash = hashlib.sha256()
        self._trip = sandbox.trip(order, self)
        self._server: Server | None = None
        self._record = Http(
            zone="proxy",
            verdict="allow",
            method="GET",
            url=str(order.url),
            rule=order.rule.name if order.rule else "",
            route="direct",
            sent=order.size,
        )

    @property
    def awaits_upstream(self) -> bool:
        return self._server is not None and not self.held

    def use(self, server: Server) -> None:
        self.used = True
        self._server, server.source = server, self
        self._trip.begin()

    def deliver(self, reply: Reply | None, data: bytes, done: bool) -> None:
        entry, record, server = self.entry, self._record, self._server
        assert server
        if reply:
            record.status = reply.status
            if reply.status != 200:
                self._divert().deliver(reply, data, done)
                return
            entry.head, entry.size = http.without(reply.head, _NOT_KEPT), reply.length
            reply = Reply(200, _FOR_THE_PROXY % formatdate(usegmt=True).encode(), reply.length)
        record.received += len(data)
        # The marks are on file before the proxy has the bytes, so it can never be ahead of them.
        for block, last in self._blocks.feed(data, done):
            entry.marks.add(block, last)
        self._hash.update(data)
        if done:
            entry.sha256, entry.size = self._hash.digest(), record.received
            record.sha256 = entry.sha256.hex()
            self._end()
        server.deliver(reply, data, done)

    def fail(self, failure: FailureError) -> None:
        self._record.error = f"upstream error: {failure}"
        self._divert().fail(failure)

    def hold(self, held: bool) -> None:
        self.held = held
        self._trip.hold(held)

    def cancel(self) -> None:
        """The proxy has hung up."""
        if self._server:
            self.revoke()
            self._waiting.fail(FailureError("it gave up its fetch"))

    def revoke(self) -> None:
        self._trip.cancel()
        if server := self._server:
            self._record.error = "cancelled"
            self._end()
            server.connection.abort()

    def _divert(self) -> Stream:
        """Errors and redirects go round the proxy, which would mangle them."""
        server = self._server
        assert server
        self._end()
        self.diverted = self._trip.receiver = stream = Stream()
        stream.source = self._trip
        self._waiting.fail(FailureError("upstream did not send the package"))
        server.answer(404, "gone", "there is nothing to cache")
        return stream

    def _end(self) -> None:
        self._server = None
        self._reporter.add(self._record)
