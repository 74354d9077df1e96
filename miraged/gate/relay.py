"""`tunnel` and `tcp` rules: bytes pass both ways unread, counted against the rule's cap."""

import asyncio
from typing import TYPE_CHECKING, Literal, cast

from miraged.errors import describe
from miraged.evidence.records import Tunnel
from miraged.gate import notices
from miraged.gate.connection import Connection, Stage
from miraged.gate.dial import Outbound
from miraged.gate.flow import FailureError
from miraged.gate.limits import SILENCE_TIME
from miraged.policy.matching import Decision

if TYPE_CHECKING:
    from miraged.gate.sandbox import Sandbox

ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"


class Relay(Stage, Outbound):
    """The stage of the workload's connection, and the protocol of upstream's."""

    def __init__(
        self,
        connection: Connection,
        sandbox: "Sandbox",
        kind: Literal["tls", "tcp"],
        host: str,
        port: int,
        decision: Decision,
        owes_reply: bool = False,  # To a CONNECT.
    ) -> None:
        super().__init__(connection)
        self._sandbox = sandbox
        self._reporter = sandbox.reporter
        self._rule = decision.rule
        self._owes_reply = owes_reply
        self._upstream: asyncio.Transport | None = None
        self._full = self._upstream_ended = self._workload_ended = self._over = False
        self._record = Tunnel(
            zone="workload",
            verdict="allow" if decision.allowed else "would_deny",
            reason=decision.reason,
            quiet=decision.quiet,
            kind=kind,
            host=host,
            port=port,
            rule=decision.rule.name if decision.rule else "",
        )
        self._dialling = asyncio.create_task(self._dial())

    async def _dial(self) -> None:
        record = self._record
        try:
            if not self._reporter.affords(self._rule, len(self.connection.buffer) or 1):
                raise FailureError("the cap is spent", 403, "upload_spent")
            if self._over_budget():
                raise FailureError("the budget is spent", 403, "budget_spent")
            await self._sandbox.dialer.connect(self, "tcp", record.host, record.port)
        except FailureError as failure:
            if failure.reason:
                self._over = True
                kind, text = "denied", notices.denial(self._deny(failure.reason))
            else:
                kind = "upstream error"
                text = record.error = f"upstream error: {failure}"
            if self._owes_reply:
                self.connection.write(notices.parting(failure.status, kind, text))
            self.connection.close()

    def _over_budget(self) -> bool:
        """Under a wildcard, the name itself leaves the host as it is looked up."""
        sandbox, rule = self._sandbox, self._rule
        if not rule or rule.budget is None:
            return False
        return sandbox.watch.pay(rule, self._record.host, None, None, sandbox.audit) != "paid"

    def _deny(self, reason: str) -> Tunnel:
        record = self._record
        denial = Tunnel(
            zone="workload",
            verdict="deny",
            reason=reason,
            kind=record.kind,
            host=record.host,
            port=record.port,
            rule=record.rule,
        )
        self._reporter.deny(denial, self.connection.source_port)
        return denial

    # The workload's side.

    def advance(self) -> bool:
        if not self._upstream or self._full or self._upstream.is_closing():
            return False
        data, self.connection.buffer = self.connection.buffer, b""
        if self._reporter.charge(self._rule, len(data)):
            self._record.sent += len(data)
            self.waited = 0
            self._upstream.write(data)
        else:
            self._cut("upload_spent")
        return True

    def review(self) -> None:
        sandbox, record = self._sandbox, self._record
        decision = sandbox.matcher.connect(record.host, record.port)
        self._rule = rule = decision.rule
        if not sandbox.audit and not (rule and (rule.kind == "tcp" or record.kind == "tls")):
            self._cut(decision.reason or "revoked")
        elif self._upstream and not sandbox.dialer.permits(record.host, self.address):
            self._cut("revoked")

    def _cut(self, reason: str) -> None:
        self._deny(reason)
        self._record.error = f"cut off: {reason}"
        self.connection.abort()

    def ended(self) -> None:
        if self._upstream and not self.connection.buffer and not self._workload_ended:
            self._workload_ended = True
            if self._upstream_ended:
                self._upstream.close()
            elif not self._upstream.is_closing():
                self._upstream.write_eof()

    def blocked(self, blocked: bool) -> None:
        if self._upstream and not self._upstream.is_closing() and not self._upstream_ended:
            if blocked:
                self._upstream.pause_reading()
            else:
                self._upstream.resume_reading()

    def tick(self) -> None:
        if self.waited > SILENCE_TIME:
            self._record.error = "silent for too long"
            self.connection.abort()

    def closed(self) -> None:
        self._dialling.cancel()
        if self._upstream:
            self._upstream.abort()
        if not self._over:
            self._over = True
            self._reporter.add(self._record)

    # Upstream's side.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._upstream = cast(asyncio.Transport, transport)
        if not self._over:
            self.review()  # The policy may have been reloaded meanwhile.
        if self._over:
            self._upstream.abort()
            return
        self._reporter.announce(self._record)
        self._reporter.send()
        if self._owes_reply:
            self.connection.write(ESTABLISHED)
        self.connection.wake()

    def data_received(self, data: bytes) -> None:
        if not self._over:
            self._record.received += len(data)
            self.waited = 0
            self.connection.write(data)

    def eof_received(self) -> bool:
        self._upstream_ended = True
        if not self.connection.transport.is_closing():
            self.connection.transport.write_eof()
        return not self._workload_ended  # Whether to keep the other half open.

    def pause_writing(self) -> None:
        self._full = True

    def resume_writing(self) -> None:
        self._full = False
        self.connection.wake()

    def connection_lost(self, exc: Exception | None) -> None:
        if exc and not self._over:
            self._record.error = f"upstream error: {describe(exc)}"
        self.connection.close()
