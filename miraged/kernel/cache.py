"""Results that are slow to work out, and that hold for as long as this boot does.

All state folders share them. They include code for the kernel, so the folder must be root's alone.
An entry that cannot be trusted, read or written only costs the time to make it again.
"""

import contextlib
import hashlib
import os
import stat
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import msgspec

from miraged import paths
from miraged.kernel import linux

T = TypeVar("T")

_SEAL_SIZE = 32


def remember(key: object, kind: type[T], make: Callable[[], tuple[T, Iterable[str]]]) -> T:
    """`make` also names the files that it used. A new size or date on any makes the entry stale."""
    name = hashlib.sha256(msgspec.msgpack.encode([linux.boot_id(), key])).hexdigest()
    with contextlib.suppress(OSError, msgspec.DecodeError):
        body = _read(_folder() / name)
        stamps, raw = msgspec.msgpack.decode(body, type=tuple[dict[str, str], msgspec.Raw])
        if stamps == _stamps(stamps):
            return msgspec.msgpack.decode(raw, type=kind)
    value, used = make()
    with contextlib.suppress(OSError):
        _write(_folder() / name, msgspec.msgpack.encode((_stamps(used), value)))
    return value


def _stamps(files: Iterable[str]) -> dict[str, str]:
    found = ((file, os.stat(file)) for file in files)
    return {file: f"{it.st_size} {it.st_mtime_ns}" for file, it in found}


def _folder() -> Path:
    paths.CACHE_DIR.mkdir(0o700, exist_ok=True)
    found = paths.CACHE_DIR.lstat()
    if found.st_uid != 0 or found.st_mode != stat.S_IFDIR | 0o700:
        raise PermissionError(paths.CACHE_DIR)
    return paths.CACHE_DIR


def _seal(entry: Path, body: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + body).digest()


def _read(entry: Path) -> bytes:
    """Empty if it is damaged, or was written for another key."""
    data = entry.read_bytes()
    body = data[_SEAL_SIZE:]
    return body if data[:_SEAL_SIZE] == _seal(entry, body) else b""


def _write(entry: Path, body: bytes) -> None:
    draft = entry.with_suffix(f".{os.urandom(8).hex()}")
    try:
        draft.write_bytes(_seal(entry, body) + body)
        draft.rename(entry)
    finally:
        draft.unlink(missing_ok=True)
