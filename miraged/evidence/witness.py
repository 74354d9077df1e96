"""A witness (c2sp.org/tlog-witness): it cosigns a log's checkpoint only if the log just grew."""

import sqlite3
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from miraged.errors import MiragedError
from miraged.evidence import merkle
from miraged.evidence.keyring import load_key, make_key
from miraged.evidence.note import Checkpoint, EvidenceError, Note, b64, decimal, unb64, utf8
from miraged.evidence.signatures import WITNESS, Key, Signer, signed_by
from miraged.folders import locked

MAX_PROOF = 63
STATE_VERSION = 1
_KEY, _DATABASE = "witness.key", "witness.db"


class Request(NamedTuple):
    old: int
    proof: list[bytes]
    note: Note

    @classmethod
    def parse(cls, body: bytes) -> "Request":
        head, _, note = utf8(body).partition("\n\n")
        first, *proof = head.split("\n")
        if not first.startswith("old ") or len(proof) > MAX_PROOF:
            raise EvidenceError(f"expected `old SIZE` and up to {MAX_PROOF} hashes")
        hashes = [unb64(line, merkle.HASH_SIZE) for line in proof]
        return cls(decimal(first.removeprefix("old ")), hashes, Note.parse(note))

    def __bytes__(self) -> bytes:
        return "\n".join([f"old {self.old}", *map(b64, self.proof), "", str(self.note)]).encode()


class RefusedError(Exception):
    def __init__(self, status: HTTPStatus, reason: object) -> None:
        super().__init__(reason)
        self.status = status


def witness_key(folder: Path, name: str | None) -> Signer:
    """Makes the key, and the memory that goes with it, on first use."""
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    with locked(folder):
        if not (folder / _KEY).exists():
            if not name:
                raise MiragedError(f"{folder} has no key yet; give it a name with --name")
            with closing(sqlite3.connect(folder / _DATABASE)) as database:
                database.executescript(
                    f"PRAGMA user_version = {STATE_VERSION}; PRAGMA journal_mode = WAL;"
                    "CREATE TABLE IF NOT EXISTS heads (origin TEXT PRIMARY KEY, size, root, note)"
                )
            make_key(folder / _KEY, name, WITNESS)
    signer = load_key(folder / _KEY)
    if name not in (None, signer.key.name):
        raise MiragedError(f"the key in {folder} is named {signer.key.name}, not {name}")
    return signer


class Witness:
    def __init__(self, folder: Path, name: str | None, logs: Mapping[str, Sequence[Key]]) -> None:
        """`logs` gives each origin's keys."""
        self.signer = witness_key(folder, name)
        self._logs = logs
        self._lock = threading.Lock()
        path = folder.absolute() / _DATABASE
        try:
            # Never created here: a witness that forgot its heads would cosign any fork.
            self._database = sqlite3.connect(
                f"{path.as_uri()}?mode=rw", uri=True, isolation_level=None, check_same_thread=False
            )
            self._database.execute("PRAGMA synchronous = FULL")
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
        except sqlite3.Error as error:
            raise MiragedError(f"{path}: {error}; without it, start anew with a new key") from None
        if version != STATE_VERSION:
            raise MiragedError(f"{path} is damaged, or was written by a newer miraged")

    def add_checkpoint(self, body: bytes) -> str:
        """Returns the cosignature's line, or raises RefusedError."""
        try:
            request = Request.parse(body)
            checkpoint = Checkpoint.parse(request.note.text, extended=True)
        except EvidenceError as error:
            raise RefusedError(HTTPStatus.BAD_REQUEST, error) from None
        if checkpoint.origin not in self._logs:
            raise RefusedError(HTTPStatus.NOT_FOUND, "this witness does not know that origin")
        try:
            if not signed_by(request.note, self._logs[checkpoint.origin]):
                raise EvidenceError("no key that this witness knows for that origin signed it")
        except EvidenceError as error:
            raise RefusedError(HTTPStatus.FORBIDDEN, error) from None
        if request.old > checkpoint.size:
            raise RefusedError(HTTPStatus.BAD_REQUEST, "the old size is above the new")
        with self._lock, self._database:
            self._database.execute("BEGIN IMMEDIATE")  # Keeps out other processes too.
            self._advance(request, checkpoint)
        return str(self.signer.cosign(request.note.text, int(time.time())))

    def _advance(self, request: Request, new: Checkpoint) -> None:
        found = self._database.execute("SELECT size, root FROM heads WHERE origin = ?", new[:1])
        size, root = found.fetchone() or (0, merkle.EMPTY_ROOT)
        if request.old != size:
            raise RefusedError(HTTPStatus.CONFLICT, size)
        if size:
            grew = merkle.consistent(size, root, new.size, new.root, request.proof)
        else:
            grew = not request.proof and (new.size > 0 or new.root == root)
        if not grew:
            reason = f"{new.origin} at size {new.size} does not extend what was seen at size {size}"
            raise RefusedError(HTTPStatus.UNPROCESSABLE_ENTITY, reason)
        self._database.execute("REPLACE INTO heads VALUES (?, ?, ?, ?)", (*new, str(request.note)))
