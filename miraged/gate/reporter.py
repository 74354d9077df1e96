"""Sends a sandbox's records, and what it has spent, to the supervisor in batches."""

import asyncio
import time
from collections import Counter

from msgspec.structs import replace

from miraged.detect.findings import Finding
from miraged.evidence.records import Dns, GateRecord, Http, Suppressed, Tunnel, Zone
from miraged.gate.clock import CLOCK
from miraged.gate.limits import DENIAL_BURST, DENIALS_A_SECOND, REPORT_DELAY
from miraged.gate.messages import Found, OpenSandbox, Report, Spent
from miraged.policy.matching import Rule
from miraged.wire_async import AsyncChannel

_BATCH = 512  # Keeps a message of the longest records well under the wire's limit.


class Reporter:
    def __init__(self, channel: AsyncChannel, opening: OpenSandbox) -> None:
        self._channel = channel
        self.sandbox = opening.sandbox
        self.information = opening.information
        self._records: list[GateRecord] = []
        self._spent = opening.spent
        self._changed: set[str] = set()  # The rules whose figures the supervisor lacks.
        self._timer: asyncio.TimerHandle | None = None
        self._suppressed: Counter[Zone] = Counter()
        self._paid_until: dict[Zone, float] = {}

    def add(self, record: GateRecord) -> None:
        """For whatever let something through: never suppressed."""
        self._records.append(record)
        if len(self._records) >= _BATCH:
            self.send()
        elif not self._timer:
            self._send_soon()

    def deny(self, record: Dns | Http | Tunnel, source_port: int = 0) -> None:
        record.source_port = source_port
        now = time.monotonic()
        paid_until = max(now, self._paid_until.get(record.zone, 0)) + 1 / DENIALS_A_SECOND
        if paid_until - now <= DENIAL_BURST / DENIALS_A_SECOND:
            self._paid_until[record.zone] = paid_until
            self.add(record)
        else:
            self._suppressed[record.zone] += 1
            CLOCK.watch(self)

    def announce(self, record: Http | Tunnel) -> None:
        """Puts something on record while it still runs, in case the gate dies first."""
        if not record.stage:
            self.add(replace(record, stage="open"))
            record.stage = "close"

    def charge(self, rule: Rule | None, size: int) -> bool:
        """Counts bytes that are about to be sent, unless they would pass the rule's cap."""
        if rule:
            spent = self._spent.get(rule.name, 0) + size
            if spent > rule.upload:
                return False
            self._spent[rule.name] = spent
            self.changed(rule)
        return True

    def changed(self, rule: Rule) -> None:
        """More has been spent under it."""
        self._changed.add(rule.name)
        if not self._timer:
            self._send_soon()

    def alert(self, finding: Finding, *, statistical: bool = False) -> None:
        self.send()  # What led to it comes first.
        self._channel.send(Found(self.sandbox, finding, statistical))

    def affords(self, rule: Rule | None, size: int) -> bool:
        return not rule or self._spent.get(rule.name, 0) + size <= rule.upload

    def tick(self) -> None:
        self.flush()

    def flush(self) -> None:
        """Sends everything, suppressed counts too."""
        CLOCK.forget(self)
        for zone, count in self._suppressed.items():
            self._records.append(Suppressed(zone=zone, layer="gate", count=count))
        self._suppressed.clear()
        self.send()

    def send(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._changed:
            rules, self._changed = self._changed, set()
            spent = {rule: self._spent[rule] for rule in self._spent.keys() & rules}
            accounts = {rule: self.information[rule] for rule in self.information.keys() & rules}
            self._channel.send(Spent(self.sandbox, spent, accounts))
        if self._records:
            records, self._records = self._records, []
            self._channel.send(Report(self.sandbox, records))

    def _send_soon(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(REPORT_DELAY, self.send)
