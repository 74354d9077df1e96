"""Raises alerts: folds repeats, puts them in the runs' logs, and keeps the book."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import structlog

from miraged.alerts import FILE, Book, Entry
from miraged.daemon.sandbox import Sandbox
from miraged.evidence import clock, files
from miraged.evidence.records import SEVERITIES, Ack, Alert

MAX_KEPT = 2000


log = structlog.get_logger()


def _importance(entry: Entry) -> tuple[bool, int]:
    return not entry.acknowledged, SEVERITIES.index(entry.severity)


class Alerting:
    def __init__(self, state_dir: Path) -> None:
        self.book = Book.read(state_dir)
        self.raised: Counter[tuple[str, str]] = Counter()
        self.on_new: Callable[[], None] = lambda: None
        self._path = state_dir / FILE
        self._writing = asyncio.Lock()
        self.changed = False

    def open(self) -> list[Entry]:
        return [entry for entry in self.book.entries if not entry.acknowledged]

    def raise_(self, alert: Alert, told: Sequence[Sandbox], response: str) -> bool:
        """Gives `alert` its id, or folds it into an open one. True if it was recorded."""
        runs, now = [sandbox.saved.run for sandbox in told], clock.now()
        self.raised[alert.rule, alert.severity] += 1
        self.changed = True
        same = alert.rule, alert.severity, alert.culprit, runs
        entry = next(
            (e for e in self.open() if (e.rule, e.severity, e.culprit, e.runs) == same), None
        )
        if entry:
            entry.count, entry.last = entry.count + 1, now
            if entry.count.bit_count() > 1:
                return False  # Recorded again each time that the count doubles.
            alert.figures = {**alert.figures, "repeats": entry.count}
        else:
            entry = self._add(alert, runs, now, response)
        for sandbox in told:
            # A bundle reveals nothing of other runs, so a run is never told another's name.
            peers = [sandbox.name] * (sandbox.name in alert.peers)
            sandbox.record([msgspec.structs.replace(alert, id=entry.id, peers=peers)])
        return True

    def acknowledge(self, alert_id: str, running: Sequence[Sandbox]) -> None:
        entry = self.book.find(alert_id)
        if not entry.acknowledged:
            entry.acknowledged, self.changed = clock.now(), True
            for sandbox in running:
                if sandbox.saved.run in entry.runs:
                    sandbox.record([Ack(id=entry.id)])

    async def save(self) -> None:
        async with self._writing:
            if self.changed:
                self.changed = False
                try:
                    content = msgspec.json.encode(self.book)
                    await asyncio.to_thread(files.replace, self._path, content)
                except OSError:
                    self.changed = True

    def _add(self, alert: Alert, runs: list[str], now: str, response: str) -> Entry:
        entry = Entry(
            id=secrets.token_hex(4),
            rule=alert.rule,
            severity=alert.severity,
            culprit=alert.culprit,
            peers=alert.peers,
            runs=runs,
            figures=alert.figures,
            first=now,
            last=now,
            response=response,
        )
        entries = self.book.entries
        entries.append(entry)
        if len(entries) > MAX_KEPT:  # The runs' logs still hold it.
            entries.remove(min(entries, key=_importance))
        say = {"notice": log.info, "warning": log.warning, "critical": log.critical}[entry.severity]
        say("alert", alert=entry.id, rule=entry.rule, culprit=entry.culprit, response=response)
        self.on_new()
        return entry
