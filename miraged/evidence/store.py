"""The daemon's evidence: each run's log, and the ledger that vouches for them.

Order makes it safe against a crash: records reach the disk before the entry that speaks of them,
and a checkpoint is handed out only after it has reached the disk too.
"""

import os
import shutil
import threading
import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from miraged.errors import MiragedError
from miraged.evidence import clock, files
from miraged.evidence.entries import EVENTS, POLICY, Entry, Quote, encode, run_of
from miraged.evidence.keyring import Keyring
from miraged.evidence.ledger import Ledger
from miraged.evidence.note import b64
from miraged.evidence.records import End, Start
from miraged.evidence.runlog import END_PREFIX, RunLog
from miraged.evidence.state import PLACE, read_place, run_folder

HEARTBEAT_SECONDS = 10
IDLE_HEARTBEAT_SECONDS = 60
MAX_COMMIT = 1024  # Entries. A commit travels whole, in a fleet message of at most 1 MiB.
_TAIL = 64 << 10  # More than any end record.


class Store:
    """For the one process that holds the state folder's lock."""

    def __init__(self, state_dir: Path, origin: str | None = None) -> None:
        self.state_dir = state_dir
        self.keys = Keyring(state_dir, origin)
        (state_dir / "runs").mkdir(0o700, exist_ok=True)
        self.ledger = Ledger(state_dir, self.keys.origin, self.keys.signers)
        self._draft = state_dir / "runs" / "new"
        self._runs: dict[str, RunLog] = {}
        self._lock = threading.Lock()
        self._heartbeat = float("-inf")
        self._settle_draft()
        for run in self.unfinished():
            # A crash came between the end record and its entry. `resume` will report any damage.
            with suppress(MiragedError, OSError):
                if self._has_end(run) and (log := self.resume(run)).ended:
                    self._end(log)

    def begin(self, start: Start, policy: bytes) -> RunLog:
        if sha256(policy).hexdigest() != start.policy_digest or len(policy) > files.MAX_LINE // 2:
            raise MiragedError("the policy is over 8 MiB, or not the one in the start record")
        with self._lock:
            self._settle_draft()
            self._draft.mkdir(0o700)
            run = RunLog(self._draft / EVENTS)
            try:
                self._begin(run, start, policy)
            except BaseException:
                run.close()
                raise
            self._runs[run.id] = run
            return run

    def _begin(self, run: RunLog, start: Start, policy: bytes) -> None:
        try:
            run.append([start])
            if run.size_bytes > files.MAX_LINE:
                raise MiragedError("the command, mounts and labels are too long to record")
            salt, origin = b64(os.urandom(18)), self.keys.origin
            entry = replace(run.head("start", ""), name=start.name, origin=origin, salt=salt)
            place = self.ledger.place
            run.id, run.start = run_of(entry, encode(entry), place.index), start
            (self._draft / PLACE).write_bytes(encode(replace(place, run=run.id, name=start.name)))
            (self._draft / POLICY).write_bytes(policy)
            files.sync(*self._draft.iterdir(), self._draft, self._draft.parent)
            self._commit([entry])
        finally:
            self._settle_draft()

    def unfinished(self) -> list[str]:
        """The runs with no end in the ledger, oldest first."""
        with self._lock:
            return list(self.ledger.heads)

    def resume(self, run_id: str) -> RunLog:
        with self._lock:
            if run_id not in self.ledger.heads:
                raise MiragedError(f"there is no unfinished run {run_id}")
            if run_id not in self._runs:
                path = run_folder(self.state_dir, run_id) / EVENTS
                self._runs[run_id] = RunLog.reopen(path, run_id, self.ledger.heads[run_id])
            return self._runs[run_id]

    def checkpoint(self) -> None:
        """Signs whatever is new. If one log cannot be written, the others still are."""
        with self._lock:
            entries, failure = [], None
            for run in self._runs.values():
                try:
                    entries += self._news(run)
                except OSError as error:
                    failure = error
            interval = HEARTBEAT_SECONDS if self._runs else IDLE_HEARTBEAT_SECONDS
            # Due even on a busy host, since a quiet run's bundle has the others' times sealed.
            if time.monotonic() - self._heartbeat >= interval:
                entries.append(Entry("heartbeat", clock.now()))
                self._heartbeat = time.monotonic()
            if entries:
                self._commit(entries)
            self.ledger.sync()
            if failure:
                raise failure
            self.ledger.save()

    def finish(self, run: RunLog, end: End) -> None:
        """After an OSError the end is kept, and the next `finish` or `checkpoint` writes it."""
        run.append([end])
        self._end(run)

    def add_pruned(self, causes: dict[str, str]) -> None:
        """Puts on record that the host has deleted these runs' logs, and why."""
        with self._lock:
            time = clock.now()
            self._commit([Entry("pruned", time, run, cause=why) for run, why in causes.items()])

    def add_witnessed(self, note: str, quote: Quote | None, quorum: bool) -> None:
        with self._lock:
            entry = Entry("witnessed", clock.now(), note=note, quote=quote, quorum=quorum)
            self.ledger.add_witnessed(entry)

    def close(self) -> None:
        """Runs with no end stay as they are, for the next daemon to resume."""
        try:
            if self._runs:
                self.checkpoint()
            with self._lock:
                self.ledger.save()
        finally:
            with self._lock:
                while self._runs:
                    self._runs.popitem()[1].close()
                self.ledger.close()

    def _end(self, run: RunLog) -> None:
        with self._lock:
            if run.id in self._runs:
                self._commit(self._news(run))
            self.ledger.sync()

    def _news(self, run: RunLog) -> list[Entry]:
        if run.size == self.ledger.heads[run.id].size:
            return []
        entry = run.head("head", run.id)
        if run.ended and entry.size == run.size:
            entry.type = "end"
        run.sync()
        return [entry]

    def _commit(self, entries: list[Entry]) -> None:
        try:
            for first in range(0, len(entries), MAX_COMMIT):
                self.ledger.commit(entries[first : first + MAX_COMMIT])
        finally:
            for entry in entries:
                if entry.type == "end" and entry.run not in self.ledger.heads:
                    self._runs.pop(entry.run).close()

    def _settle_draft(self) -> None:
        """A new run's folder takes its name if its start reached the ledger, and goes if not."""
        if not self._draft.exists():
            return
        try:
            place = read_place(self._draft)
        except (FileNotFoundError, MiragedError):
            place = self.ledger.place
        if place.index < self.ledger.place.index:
            self._draft.rename(run_folder(self.state_dir, place.run))
        else:
            shutil.rmtree(self._draft)

    def _has_end(self, run: str) -> bool:
        with (run_folder(self.state_dir, run) / EVENTS).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL))
            return b"\n" + END_PREFIX in file.read()
