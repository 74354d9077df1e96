"""Runs the information detectors for one sandbox, and tells the supervisor what they find."""

import asyncio
import time
from collections.abc import Callable
from typing import Literal

from miraged.detect.findings import Finding
from miraged.detect.information import Account, Meter, Stake
from miraged.detect.sharing import SharedCache
from miraged.detect.tunnels import Tunnels
from miraged.gate.http import UNSIZED, Fields, Reply
from miraged.gate.reporter import Reporter
from miraged.policy.matching import Rule
from miraged.policy.normal import Url

_MOST_NOTICES = 16  # Of each statistical kind, so that a sandbox cannot flood its log with them.


class Waiting:
    """The Source of a request that fits its budget only if those before it are confirmed."""

    def __init__(self, queue: "dict[Waiting, None]", retry: Callable[[], None]) -> None:
        self._queue, self.retry = queue, retry
        queue[self] = None

    def hold(self, held: bool) -> None:
        pass

    def cancel(self) -> None:
        self._queue.pop(self, None)


class Watch:
    def __init__(self, reporter: Reporter) -> None:
        self.waiting: dict[Waiting, None] = {}
        self._reporter = reporter
        self._meters: dict[str, Meter] = {}
        self._alerted: dict[str, int] = {}  # By rule, the day.
        self._tunnels = Tunnels()
        self._notices = {"dns.tunnel": 0, "proxy.signalling": 0}

    def pay(
        self, rule: Rule, host: str, url: Url | None, fields: Fields | None, audit: bool
    ) -> Stake | Literal["paid", "spent", "wait"]:
        """For a rule that has a budget. Audit mode counts on past it."""
        assert rule.budget is not None
        parts: list[str | bytes] = [] if host == rule.host else [host.removesuffix(rule.host[1:])]
        if rule.kind != "repository" and url and fields:  # There, the gate writes all of these.
            lines = (line for line in fields.block.split(b"\r\n") if not _framing(line))
            parts += filter(None, (url.query, *lines))
        path = url.path.removeprefix(rule.path) if url else None
        if not (meter := self._meters.get(rule.name)):
            account = self._reporter.information.setdefault(rule.name, Account())
            meter = self._meters[rule.name] = Meter(account)
        outcome = meter.pay(1 << 62 if audit else rule.budget, time.time(), parts, path)
        self._reporter.changed(rule)
        if outcome == "spent" and self._alerted.get(rule.name) != meter.account.day:
            self._alerted[rule.name] = meter.account.day
            spent = {"budget": rule.budget, "bytes": int(meter.account.today)}
            finding = Finding(
                "information.budget", "critical", "", [], {"rule": rule.name, **spent}
            )
            self._reporter.alert(finding)
        return outcome

    def settle(self, rule: Rule, stake: Stake, reply: Reply | None) -> None:
        meter = self._meters[rule.name]
        if not reply or reply.status >= 500 or reply.status == 429:
            meter.settle(stake, found=None)
        elif not (200 <= reply.status < 300 or reply.status == 304):
            meter.settle(stake, found=False)
        elif reply.length == UNSIZED or reply.status != 200:
            meter.settle(stake, found=True)
        else:
            meter.settle(stake, found=True, reply=(reply.length, reply.get(b"etag")))
        self._reporter.changed(rule)
        if self.waiting:
            asyncio.get_running_loop().call_soon(self._retry)

    def denied_name(self, name: str, qtype: str) -> None:
        if figures := self._tunnels.denied(name, qtype):
            self._notice(Finding("dns.tunnel", "warning", "", [], figures))

    def asked_group(self, cache: SharedCache, url: str) -> None:
        # Only a notice: a member could warm some of the versions that an honest one will fetch.
        if figures := cache.asked(self._reporter.sandbox, url):
            self._notice(Finding("proxy.signalling", "notice", "", [], figures))

    def _notice(self, finding: Finding) -> None:
        self._notices[finding.rule] += 1
        if self._notices[finding.rule] <= _MOST_NOTICES:
            self._reporter.alert(finding, statistical=True)

    def _retry(self) -> None:
        for waiting in list(self.waiting):
            waiting.cancel()
            behind = len(self.waiting)
            waiting.retry()
            if len(self.waiting) > behind:  # It waits again, so more stakes are still to settle.
                break


def _framing(line: bytes) -> bool:
    return line.lower().startswith((b"host:", b"content-length:"))
