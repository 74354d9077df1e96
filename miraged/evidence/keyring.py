"""Signing keys on disk: made on first use, private to their owner, and rotated in two steps."""

import os
import re
from pathlib import Path

from miraged.errors import MiragedError
from miraged.evidence import files
from miraged.evidence.note import KEY_NAME, MAX_SIGNATURES, EvidenceError, b64, unb64
from miraged.evidence.signatures import LOG, Signer
from miraged.folders import locked

MAX_NAME = 200
MAX_KEYS = MAX_SIGNATURES // 2  # The rest of a checkpoint's signatures are for witnesses.


def make_key(path: Path, name: str, kind: int) -> None:
    """Writes the form that Go's `sumdb/note` reads."""
    if not re.fullmatch(KEY_NAME, name) or not name.isprintable() or len(name) > MAX_NAME:
        raise MiragedError(
            f"{name!r} cannot name a key: use up to {MAX_NAME} characters, with no space or +"
        )
    seed = os.urandom(32)
    key_id = Signer(name, kind, seed).key.id.hex()
    files.replace(path, f"PRIVATE+KEY+{name}+{key_id}+{b64(bytes([kind]) + seed)}\n".encode())


def load_key(path: Path) -> Signer:
    try:
        _, _, name, key_id, secret = path.read_text("utf-8").strip().split("+", 4)
        raw = unb64(secret, 33)
        signer = Signer(name, raw[0], raw[1:])
        if signer.key.id.hex() == key_id:
            return signer
    except (ValueError, EvidenceError):
        pass  # Their messages would quote the secret.
    raise MiragedError(f"{path} is damaged; restore it from a backup")


class Keyring:
    """The ledger's keys. Every key that is not retired signs every checkpoint."""

    def __init__(self, state_dir: Path, origin: str | None = None) -> None:
        self._folder = state_dir / "keys"
        self._loaded: dict[Path, Signer] = {}
        state_dir.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        with locked(self._folder):
            if not self._private():
                if any(self._folder.glob("log-*.pub")):
                    raise MiragedError(f"{self._folder} has lost its private key; restore it")
                self._add(origin or f"miraged/{os.urandom(8).hex()}")
                files.sync(state_dir)
        self.origin = self.signers()[0].key.name
        if origin not in (None, self.origin):
            raise MiragedError(
                f"the keys in {self._folder} are for the origin {self.origin}, not {origin}: "
                "set that origin, or use a new state folder"
            )

    def signers(self) -> list[Signer]:
        """Looks at the folder each time, so that a live daemon follows a rotation."""
        if self._private() != list(self._loaded):
            with locked(self._folder):
                self._load()
        return list(self._loaded.values())

    def rotate(self) -> None:
        with locked(self._folder):
            if len(self._private()) >= MAX_KEYS:
                raise MiragedError(f"{MAX_KEYS} keys sign already; run `miraged keys retire` first")
            self._add(self.origin)
            self._load()

    def retire(self) -> int:
        """Deletes every private key but the newest, and returns how many. Public keys stay."""
        with locked(self._folder):
            self._load()
            for path in (old := self._private()[:-1]):
                path.unlink()
            files.sync(self._folder)
        return len(old)

    def _private(self) -> list[Path]:
        return sorted(self._folder.glob("log-*.key"))

    def _add(self, origin: str) -> None:
        number = max((int(path.stem[4:]) for path in self._private()), default=0) + 1
        make_key(self._folder / f"log-{number:06}.key", origin, LOG)

    def _load(self) -> None:
        loaded = {path: load_key(path) for path in self._private()}
        if not loaded:
            raise MiragedError(f"{self._folder} has lost its private key; restore it")
        for path, signer in loaded.items():
            if not (public := path.with_suffix(".pub")).exists():
                files.replace(public, f"{signer.key}\n".encode())
        self._loaded = loaded
