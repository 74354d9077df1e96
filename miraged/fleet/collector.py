"""Judges each message from the broker, keeps bundles, and raises the fleet's alerts."""

import shutil
import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import msgspec
import structlog

from miraged.errors import MiragedError
from miraged.evidence import bundle, clock, files, state
from miraged.evidence.entries import EVENTS, encode
from miraged.evidence.note import EvidenceError
from miraged.evidence.trust import Trust
from miraged.evidence.verdict import Status
from miraged.evidence.verify import verify
from miraged.fleet import messages
from miraged.fleet.messages import VERSION, Resend
from miraged.fleet.mirror import ForkError, GapError, Mirror
from miraged.text import printable

ALERTS, PROGRESS = "alerts.jsonl", "progress.json"
REPEAT_SECONDS = 60
_CRITICAL = ("fleet.fork", "fleet.tampered")

log = structlog.get_logger()


class Progress(msgspec.Struct):
    """Saved as one, so that a message read again after a crash is not taken for a replay."""

    version: int = VERSION
    sequence: int = 0  # In the broker's stream.
    serials: dict[str, int] = {}
    created: str = ""  # When that stream was made. One that is made again counts from 1.


class _Host:
    def __init__(self, folder: Path, trust: Trust, collector: "Collector") -> None:
        self.name, self.trust, self.origin = folder.name, trust, trust.logs[0].name
        self.mirror = Mirror(
            folder, trust, lambda rule, run, why: collector.alert(rule, self.origin, why, run)
        )
        self.heard, self.silent, self.refused = time.monotonic(), False, False


class Collector:
    def __init__(self, folder: Path, trusted: dict[str, Trust]) -> None:
        self._folder = folder
        self._hosts: dict[str, _Host] = {}
        self._alerted: dict[tuple[str, str], tuple[float, int]] = {}
        self._resends: dict[str, Resend] = {}
        self.progress = Progress()
        with suppress(FileNotFoundError, ValueError):
            self.progress = msgspec.json.decode((folder / PROGRESS).read_bytes(), type=Progress)
        for origin, trust in trusted.items():
            if other := self._hosts.get(name := messages.host_name(origin)):
                raise MiragedError(f"{origin} and {other.origin} would share the subject {name}")
            self._hosts[name] = _Host(folder / "hosts" / name, trust, self)
            self._keep_bundles(self._hosts[name])

    def take(self, batch: list[tuple[int, str, bytes]]) -> dict[str, Resend]:
        """Takes messages, each with its sequence and subject. Returns what to ask of which host."""
        self._resends = {}
        for sequence, subject, message in batch:
            if sequence <= self.progress.sequence:
                continue
            if host := self._hosts.get(subject.removeprefix(messages.EVIDENCE)):
                self._take(host, message)
            else:
                self.alert("fleet.unknown_host", "", f"no trust file covers {subject[:300]}")
            self.progress.sequence = sequence
        files.replace(self._folder / PROGRESS, encode(self.progress))
        return self._resends

    def look_for_silence(self, seconds: float) -> None:
        for host in self._hosts.values():
            if not host.silent and time.monotonic() - host.heard > seconds:
                host.silent = True
                self.alert(
                    "fleet.silent", host.origin, f"its ledger has not grown in {seconds:g} s"
                )

    def alert(self, rule: str, origin: str, why: str, run: str = "") -> None:
        """Those that a stranger can cause at will are folded, so that they cannot fill the disk."""
        repeats = 0
        if not run and rule != "fleet.silent":
            last, repeats = self._alerted.get((rule, origin), (float("-inf"), 0))
            if time.monotonic() - last < REPEAT_SECONDS:
                self._alerted[rule, origin] = last, repeats + 1
                return
            self._alerted[rule, origin] = time.monotonic(), 0
        severity = "critical" if rule in _CRITICAL else "warning"
        fields = {"rule": rule, "severity": severity, "host": origin, "run": run}
        alert = {**fields, "why": printable(why), "folded": repeats}
        log.warning("alert", **alert)
        with (self._folder / ALERTS).open("ab") as file:
            file.write(encode({"version": VERSION, "time": clock.now(), **alert}) + b"\n")

    def close(self) -> None:
        for host in self._hosts.values():
            host.mirror.ledger.close()

    def _take(self, host: _Host, message: bytes) -> None:
        try:
            parcel = messages.unwrap(message, host.trust.logs)
        except EvidenceError as error:
            self.alert("fleet.forged", host.origin, str(error))
            return
        ledger, newest = host.mirror.ledger, self.progress.serials.get(host.name, 0)
        before = ledger.place.index
        try:
            if not host.mirror.take(parcel) and parcel.serial <= newest:
                self.alert("fleet.replayed", host.origin, "a message came that was taken before")
        except GapError:
            if not host.refused:  # Or it would send the same again, without end.
                self._resends[host.name] = Resend(ledger.place.offset, parcel.serial)
        except EvidenceError as error:
            self._refuse(host, message, error)
        self.progress.serials[host.name] = max(newest, parcel.serial)
        if ledger.place.index > before:
            if host.silent:
                log.info("heard again", host=host.origin)
            host.heard, host.silent, host.refused = time.monotonic(), False, False
            self._keep_bundles(host)

    def _refuse(self, host: _Host, message: bytes, error: EvidenceError) -> None:
        """The message bears the host's signature, so it is kept as proof."""
        if not host.refused:
            name = f"{sha256(message).hexdigest()[:16]}.message"
            files.replace(host.mirror.folder / "rejected" / name, message)
        host.refused = True
        rule = "fleet.fork" if isinstance(error, ForkError) else "fleet.tampered"
        self.alert(rule, host.origin, str(error))

    def _keep_bundles(self, host: _Host) -> None:
        mirror, folder = host.mirror, self._folder / "bundles" / host.name
        for run in sorted(mirror.ended):
            try:
                if not (folder / run).exists():
                    if not bundle.is_settled(mirror.folder, run):
                        continue  # Its cosignatures are still to come.
                    self._keep(host, run, folder)
            except MiragedError as error:
                self.alert("fleet.tampered", host.origin, str(error), run)
            mirror.ended.remove(run)

    def _keep(self, host: _Host, run: str, folder: Path) -> None:
        draft, copy = self._folder / "draft", state.run_folder(host.mirror.folder, run)
        shutil.rmtree(draft, ignore_errors=True)
        bundle.export(host.mirror.folder, run, draft)
        result = verify(draft, host.trust, run)
        reasons = "; ".join(result.reasons())
        if result.status == Status.TAMPERED:
            raise EvidenceError(reasons)
        if result.status != Status.VERIFIED:
            self.alert(f"fleet.{result.status.name.lower()}", host.origin, reasons, run)
        files.sync(*draft.iterdir(), draft)
        (spare := copy / "link").unlink(missing_ok=True)
        spare.hardlink_to(draft / EVENTS)  # The log takes its space once.
        spare.replace(copy / EVENTS)
        folder.mkdir(parents=True, exist_ok=True)
        draft.rename(folder / run)
        log.info("kept", host=host.origin, run=run, verdict=result.headline)
