"""Judges each of a workload's HTTP requests, starts what is allowed, and records it all."""

import ssl
from functools import partial
from typing import TYPE_CHECKING

from miraged.detect.information import Stake
from miraged.evidence.records import Http, Tunnel
from miraged.gate import http, notices, rebuild, view
from miraged.gate.connection import Connection
from miraged.gate.flow import FailureError, Receiver, revoked
from miraged.gate.http import UNSIZED, Fields
from miraged.gate.package import Package
from miraged.gate.rebuild import Order
from miraged.gate.server import Server
from miraged.gate.trip import RedirectDeniedError, Trip
from miraged.gate.watch import Waiting
from miraged.policy.matching import Decision, Rule
from miraged.policy.normal import (
    DEFAULT_PORTS,
    MalformedError,
    Url,
    endpoint,
    parse_authority,
    parse_url,
    request_url,
)
from miraged.text import text

if TYPE_CHECKING:
    from miraged.gate.sandbox import Sandbox

_UNJUDGED = Decision(True)  # What audit mode lets through, under no rule.


class Workload(Server):
    """`host` and `port` are what the connection is already bound to; none on the proxy's port."""

    def __init__(
        self,
        connection: Connection,
        sandbox: "Sandbox",
        scheme: str = "http",
        host: str = "",
        port: int = 0,
    ) -> None:
        super().__init__(connection)
        self._sandbox = sandbox
        self._scheme, self._host, self._port = scheme, host, port
        self._record: Http | None = None  # Of the allowed request that is being served.
        self._order: Order | None = None
        self._lasting: Http | None = None
        self._built_from: tuple[object, Fields] | None = None
        self._block = b""
        self._needs_view = False

    def handle(self, target: bytes, fields: Fields) -> None:
        method, sandbox = self.method, self._sandbox
        if method == "CONNECT":
            self._connect(target, fields)
            return
        url, consistent = self._url(target, fields)
        decision = sandbox.matcher.http(method, url, fields.length != 0)
        record = Http(
            zone="workload",
            verdict="allow",
            reason=decision.reason,
            quiet=decision.quiet,
            method=method,
            url=str(url),
            rule=decision.rule.name if decision.rule else "",
        )
        if not consistent:
            self._deny(record, "host_mismatch")
        elif not decision.allowed and not sandbox.audit:
            self._deny(record, decision.reason)
        elif fields.values.get(b"upgrade", b"h2c") != b"h2c":  # An offer of h2c may be ignored.
            self._deny(record, "upgrade", 426)
        elif decision.allowed:
            rule = decision.rule
            if not rule or rule.budget is None or self._pay(record, rule, url, target, fields):
                self._forward(record, url, decision, fields)
        else:
            record.verdict = "would_deny"
            self._forward(record, url, _UNJUDGED, fields)

    def _url(self, target: bytes, fields: Fields) -> tuple[Url, bool]:
        """The URL, and whether everything that names its host agrees."""
        if target.startswith(b"/"):
            if not fields.host:
                raise MalformedError("bad_host", "it has no Host")
            url = request_url(self._scheme, fields.host, target)
        elif fields.origin and target.startswith(fields.origin):  # Only a short cut.
            url = request_url("http", fields.host, target[len(fields.origin) - 1 :])
        else:
            url = parse_url(target)
            named = fields.host and parse_authority(fields.host, DEFAULT_PORTS[url.scheme])
            if named and named != (url.host, url.port):
                return url, False
        return url, not self._port or (
            url.port == self._port and url.scheme == self._scheme and self._host in ("", url.host)
        )

    def _pay(self, record: Http, rule: Rule, url: Url, target: bytes, fields: Fields) -> bool:
        """Whether the request may go now. If not, it has been denied or is waiting."""
        watch = self._sandbox.watch
        outcome = watch.pay(rule, url.host, url, fields, self._sandbox.audit)
        if outcome == "paid":
            return True
        if isinstance(outcome, Stake):
            self.on_reply = partial(watch.settle, rule, outcome)
            return True
        if outcome == "spent":
            self._deny(record, "budget_spent")
        else:
            self.source = Waiting(watch.waiting, partial(self._retry, target, fields))
        return False

    def _retry(self, target: bytes, fields: Fields) -> None:
        self.source, self.waited = None, 0
        self.handle(target, fields)
        if self.sink:
            self.connection.wake()

    def _forward(self, record: Http, url: Url, decision: Decision, fields: Fields) -> None:
        sandbox, rule = self._sandbox, decision.rule
        secret = sandbox.secret(rule)
        repository = rule is not None and rule.kind == "repository"
        built, basis = self._built_from, decision if repository else secret
        if not built or built[0] is not basis or built[1] is not fields:
            self._built_from = basis, fields
            if repository:
                self._block = rebuild.repository_block(decision, fields, secret)
                self._needs_view = view.wanted(fields)
                if sandbox.proxy and not secret:
                    sandbox.proxy.warm()
            else:
                self._block = rebuild.forwarded_block(fields, secret)
                self._needs_view = secret is not None and b"range" in fields.values
        size = rebuild.head_size(record.method, record.url, self._block)
        too_long = fields.length > 0 and not sandbox.reporter.affords(rule, size + fields.length)
        if too_long or not sandbox.reporter.charge(rule, size):
            self._deny(record, "upload_spent")
            return
        record.route, record.sent = "direct", size
        self._record = record
        self._order = order = Order(
            record.method, url, self._block, rule, secret, fields.length != 0
        )
        if fields.length:
            self._upload(sandbox.trip(order, self), fields)
            return
        narrowed = view.View(order.method, fields, self) if self._needs_view else None
        receiver: Receiver = narrowed or self
        source: Package | Trip
        if decision.package and order.method == "GET":
            source = Package(sandbox, order, receiver, record)
            if sandbox.proxy and sandbox.policy.group:
                sandbox.watch.asked_group(sandbox.proxy.asked_for, record.url)
        else:
            source = sandbox.trip(order, receiver)
        if narrowed:
            narrowed.source = source
        self.source = narrowed or source
        source.begin()

    def _upload(self, trip: Trip, fields: Fields) -> None:
        """Upstream hears nothing until the body's first piece has been read and counted."""

        def send(data: bytes, last: bool) -> None:
            assert self._record
            if fields.length == UNSIZED:
                data = http.chunk(data, last)
            if not self._sandbox.reporter.charge(trip.order.rule, len(data)):
                self.fail(FailureError("the cap is spent", 403, "upload_spent"))
                return
            self._record.sent += len(data)
            trip.all_sent = last
            if self.source:
                trip.send(data)
            else:
                self.source = trip
                trip.begin(data)
            self.sink_full = not trip.has_room

        def on_room() -> None:
            self.sink_full, self.waited = not trip.has_room, 0
            self.connection.wake()

        self.sink, trip.on_room = send, on_room
        if fields.values.get(b"expect", b"").lower() == b"100-continue":
            self.connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _connect(self, target: bytes, fields: Fields) -> None:
        if self._port or fields.length:
            raise MalformedError("bad_connect", "CONNECT goes to the proxy's port, with no body")
        host, port = parse_authority(target)
        decision = self._sandbox.matcher.connect(host, port)
        record = Http(
            zone="workload",
            verdict="deny",
            quiet=decision.quiet,
            method="CONNECT",
            url=endpoint(host, port),
        )
        if fields.host and parse_authority(fields.host, port) != (host, port):
            self._deny(record, "host_mismatch")
        elif not decision.allowed and not self._sandbox.audit:
            self._deny(record, decision.reason)
        else:
            self._sandbox.connect(self.connection, host, port, decision)

    def _deny(self, record: Http, reason: str, status: int = 403) -> None:
        record.verdict, record.reason, record.status = "deny", reason, status
        self._sandbox.reporter.deny(record, self.connection.source_port)
        self.answer(status, "denied", notices.denial(record))

    def fail(self, failure: FailureError) -> None:
        record = self._record
        assert record
        if failure.reason:
            self._deny(self._revoke(record, failure.reason), failure.reason)
        elif isinstance(failure, RedirectDeniedError):
            record.error = "its redirect was denied"
            self.answer(failure.status, "denied", str(failure))
        else:
            record.error = f"upstream error: {failure}"
            message = f"{record.method} {record.url} is allowed, but upstream failed: {failure}."
            self.answer(failure.status, "upstream error", message)

    def _revoke(self, record: Http, reason: str) -> Http:
        """The denial of a request that was allowed at first.

        If any of it may have left, its own record stands too, since a denial can be suppressed.
        """
        if record.stage or self.status or (self.source and reason != "private_address"):
            record.error = f"cut off: {reason}"
        else:
            self._record = None
        return Http(
            zone="workload",
            verdict="deny",
            reason=reason,
            method=record.method,
            url=record.url,
            rule=record.rule,
        )

    def refused(self, error: MalformedError, line: bytes, status: int) -> None:
        if self._record:
            record = self._revoke(self._record, error.reason)
        else:
            method, _, target = line.removesuffix(b" HTTP/1.1").partition(b" ")
            record = Http(zone="workload", verdict="deny", method=text(method), url=text(target))
        record.reason, record.status = error.reason, status
        self._sandbox.reporter.deny(record, self.connection.source_port)

    def finished(self, error: str) -> None:
        if record := self._record:
            self._record = None
            record.status, record.received = self.status, self.written
            if error and not record.error:
                record.error = error
            self._sandbox.reporter.add(record)

    def announce(self, at_once: bool) -> None:
        if (record := self._record) and (at_once or record is self._lasting):
            record.status = self.status
            self._sandbox.reporter.announce(record)
        self._lasting = record

    def review(self) -> None:
        if not self._record or not (order := self._order):
            return
        sandbox, before = self._sandbox, order.rule
        decision = sandbox.matcher.http(order.method, order.url, order.has_body)
        order.rule = rule = decision.rule if decision.allowed else None
        lost_secret = before and before.credentials not in (None, rule and rule.credentials)
        lost_hop = rule and order.hop and not sandbox.matcher.redirect(rule, order.hop).allowed
        if not rule and not sandbox.audit:
            self.fail(revoked(decision.reason))
        elif lost_secret or (lost_hop and not sandbox.audit):
            self.fail(revoked())

    def silent(self) -> None:
        if self._record:
            self.fail(FailureError("it was silent for too long", 504))

    def insecure(self, error: ssl.SSLError) -> None:
        record = Tunnel(
            zone="workload",
            verdict="deny",
            reason="tls_failed",
            kind="tls",
            host=self._host,
            port=self._port,
            error=(error.reason or "").lower(),
        )
        self._sandbox.reporter.deny(record, self.connection.source_port)
