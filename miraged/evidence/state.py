"""Reads a state folder, with or without a daemon writing to it."""

import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from miraged.errors import MiragedError
from miraged.evidence.entries import RUN_ID, Entry, Signed, encode, run_of, seal, start_index
from miraged.evidence.files import read_blocks
from miraged.evidence.note import checkpoint_in

JOURNAL = "ledger/journal.jsonl"
JOURNAL_HEADER = b'["miraged-journal",1]\n'
PLACE = "place.json"
TPM_KEY = "keys/tpm.pem"
_PRUNED = "; `miraged bundle --ledger` lists those that were pruned"

_decode_entry = msgspec.json.Decoder(Entry).decode
_decode_signed = msgspec.json.Decoder(Signed).decode


class Place(msgspec.Struct, frozen=True):
    """A point in the journal. Each run keeps its own, so reading it costs the same at any age."""

    offset: int = len(JOURNAL_HEADER)
    index: int = 0
    peaks: list[bytes] = []
    run: str = ""
    name: str = ""


class Logged(NamedTuple):
    position: int
    line: bytes
    entry: Entry
    run: str

    @classmethod
    def at(cls, index: int, line: bytes, entry: Entry) -> "Logged":
        return cls(index, line, entry, run_of(entry, line, index))

    def seal(self) -> bytes:
        return seal(self.line, self.run, self.position)

    def shown_to(self, run: str) -> bytes:
        """Its line in the evidence of `run`, or of the whole host if that is ""."""
        return self.line + b"\n" if not run or self.run in ("", run) else b'"%b"\n' % self.seal()


class Commit(NamedTuple):
    """One write to the journal: entries and their checkpoint, or a lone `witnessed` entry."""

    entries: list[Logged]
    signed: Signed | None
    end: int

    @property
    def note(self) -> str:
        return self.signed.note if self.signed else self.entries[-1].entry.note

    def __bytes__(self) -> bytes:
        lines = [item.line for item in self.entries] + (
            [encode(self.signed)] if self.signed else []
        )
        return b"\n".join([*lines, b""])

    def covers(self, position: int) -> bool:
        return checkpoint_in(self.note).size > position

    def settles(self, position: int) -> bool:
        """Whether it covers that entry with all the signatures that the host meant to get."""
        final = not self.signed.witnessed if self.signed else self.entries[-1].entry.quorum
        return final and self.covers(position)


def commits(state_dir: Path, offset: int, index: int) -> Iterator[Commit]:
    """The whole commits from that point on. A torn one at the end is passed over."""
    path = state_dir / JOURNAL
    with path.open("rb") as file:
        if file.readline(100) != JOURNAL_HEADER:
            raise MiragedError(f"{path} is damaged, or was written by a newer miraged")
        limit = os.fstat(file.fileno()).st_size
        # A checkpoint that left the host and was then lost to a power cut would be a fork.
        os.fdatasync(file.fileno())
        file.seek(offset)
        try:
            yield from read_commits(file, offset, index, limit)
        except ValueError:
            damage = file.tell()
            if sum(rest.startswith(b'["checkpoint"') for rest in file) > 1:
                raise MiragedError(f"{path} is damaged before byte {damage}") from None


def read_commits(lines: Iterable[bytes], offset: int, index: int, limit: int) -> Iterator[Commit]:
    """Of a journal's lines from `offset` to `limit`. Raises ValueError at one that is malformed."""
    entries: list[Logged] = []
    for line in lines:
        if (offset := offset + len(line)) > limit or not line.endswith(b"\n"):
            return
        item = _decode_signed(line) if line.startswith(b"[") else _decode_entry(line)
        if isinstance(item, Entry):
            entries.append(Logged.at(index, line[:-1], item))
            index += 1
        if isinstance(item, Signed) or item.type == "witnessed":
            yield Commit(entries, item if isinstance(item, Signed) else None, offset)
            entries = []


def run_folder(state_dir: Path, run: str) -> Path:
    return state_dir / "runs" / run


def wait_for_folder(folder: Path) -> bool:
    """A run's takes its name just after its start is signed, or else at the daemon's restart."""
    for _ in range(200):
        if folder.exists() or not folder.with_name("new").exists():
            break
        time.sleep(0.01)
    return folder.exists()


def read_log(path: Path, start: int, end: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        try:
            yield from read_blocks(file, end - start)
        except EOFError:
            raise MiragedError(f"{path} is shorter than the ledger says") from None


def read_place(folder: Path) -> Place:
    try:
        return msgspec.json.decode((folder / PLACE).read_bytes(), type=Place)
    except ValueError as error:
        raise MiragedError(f"{folder / PLACE} is damaged: {error}") from None


def kept_runs(state_dir: Path) -> list[str]:
    """The runs whose logs are still here, oldest first."""
    folder = state_dir / "runs"
    return sorted(filter(RUN_ID.fullmatch, os.listdir(folder)), key=start_index)


def require_ledger(state_dir: Path) -> None:
    try:
        (state_dir / JOURNAL).stat()
    except FileNotFoundError:
        raise MiragedError(f"nothing has run in {state_dir}; see --state-dir") from None


def find_run(state_dir: Path, run: str) -> Place:
    """By id, or the newest with that sandbox name."""
    require_ledger(state_dir)
    if RUN_ID.fullmatch(run) and run_folder(state_dir, run).is_dir():
        return read_place(run_folder(state_dir, run))
    for kept in reversed(kept_runs(state_dir)):
        if (place := read_place(run_folder(state_dir, kept))).name == run:
            return place
    raise MiragedError(f"{state_dir} has no run with the id or name {run!r}{_PRUNED}")


def public_keys(state_dir: Path) -> list[str]:
    """Every verifier key that this host has had, oldest first."""
    paths = sorted((state_dir / "keys").glob("log-*.pub"))
    return [path.read_text("utf-8").strip() for path in paths]


def trust_file(state_dir: Path) -> str:
    """One that takes this host's word."""
    return "".join(f"log {key}\n" for key in public_keys(state_dir)) + "quorum none\n"
