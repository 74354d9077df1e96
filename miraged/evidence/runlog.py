"""One run's log, as its writer sees it."""

import json
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path

import msgspec

from miraged.errors import MiragedError
from miraged.evidence import clock, files
from miraged.evidence.entries import Entry
from miraged.evidence.merkle import Frontier
from miraged.evidence.note import b64
from miraged.evidence.records import End, Lost, Record, Start

END_PREFIX = b'{"type":"end",'

_encode_lines = msgspec.json.Encoder().encode_lines


def _encode_awkward(record: Record) -> bytes:
    """Escapes a name that is not UTF-8, as `text.text` would have, and bounds the line."""
    text = json.dumps(msgspec.to_builtins(record), ensure_ascii=False, separators=(",", ":"))
    line = re.sub("[\ud800-\udfff]", lambda m: rf"\\x{ord(m[0]) & 0xFF:02x}", text).encode() + b"\n"
    if len(line) > files.MAX_LINE and record.seq:  # No verifier would read the log past it.
        return _encode_lines([Lost(seq=record.seq, time=record.time, zone="workload", count=1)])
    return line


class RunLog:
    """Any thread may append or flush. Neither waits for a sync, and append never for a write."""

    id: str
    start: Start

    def __init__(self, path: Path) -> None:
        self._fd = files.private(path, os.O_RDWR | os.O_CREAT)
        self._tree = Frontier()
        self._written = 0
        self._pending: list[bytes] = []
        self._appending = threading.Lock()
        self._writing = threading.Lock()
        self.size = 0  # Records, those still in memory included.
        self.size_bytes = 0
        self.ended = False

    @classmethod
    def reopen(cls, path: Path, run: str, head: Entry) -> "RunLog":
        """Checks the log against its newest head, keeps the whole records after, drops the rest."""
        with path.open("rb") as file:
            log = cls(path)
            try:
                for block in files.read_blocks(file, head.length):
                    log._count(block)
                sound = b64(log._tree.root()) == head.root
            except (EOFError, MiragedError):
                sound = False
            if not sound:
                log.close()
                raise MiragedError(f"{path} no longer matches the ledger, and cannot be continued")
            for line in file:
                if log.ended or not _whole(line):
                    break
                log._count(line)
                log.ended = line.startswith(END_PREFIX)
            file.seek(0)
            log.id, log.start = run, msgspec.json.decode(file.readline(), type=Start)
        os.ftruncate(log._fd, log._written)
        log.size, log.size_bytes = log._tree.size, log._written
        return log

    def append(self, records: Sequence[Record]) -> None:
        """Nothing follows an end: records that come after one are dropped."""
        with self._appending:
            if self.ended or not records:
                return
            time = clock.now()
            for seq, record in enumerate(records, self.size):
                record.seq = seq
                record.time = time
            try:
                data = _encode_lines(records)
            except UnicodeEncodeError:
                data = b""
            if not 0 < len(data) <= files.MAX_LINE:
                data = b"".join(map(_encode_awkward, records))
            self._pending.append(data)
            self.size += len(records)
            self.size_bytes += len(data)
            self.ended = type(records[-1]) is End

    def flush(self) -> None:
        """After an OSError, the records are still here for the next try."""
        with self._writing:
            self._flush()

    def head(self, kind: str, run: str) -> Entry:
        """Flushes, and returns the entry for all that is written. `sync` before logging it."""
        with self._writing:
            self._flush()
            size, root = self._tree.size, b64(self._tree.root())
            return Entry(kind, clock.now(), run, size=size, length=self._written, root=root)

    def sync(self) -> None:
        os.fdatasync(self._fd)

    def close(self) -> None:
        with self._writing:
            self.ended = True
            os.close(self._fd)
            self._fd = -1

    def _flush(self) -> None:
        with self._appending:
            batches = self._pending.copy()
        if data := b"".join(batches):
            files.write_at(self._fd, data, self._written)
            del self._pending[: len(batches)]
            self._count(data)

    def _count(self, block: bytes) -> None:
        self._tree.extend(block.split(b"\n")[:-1])
        self._written += len(block)


def _whole(line: bytes) -> bool:
    try:
        return line.endswith(b"\n") and isinstance(msgspec.json.decode(line), dict)
    except ValueError:
        return False
