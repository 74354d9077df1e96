"""The kernel's table of a process's mounts."""

import os
import re
from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    device: str
    root: Path  # Within its file system.
    target: Path
    writable: bool
    kind: str


def escape(path: Path) -> bytes:
    return re.sub(rb"[ \t\n\\]", lambda m: b"\\%03o" % ord(m[0]), bytes(path))


def unescape(field: bytes) -> Path:
    return Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), field)))


def parse(table: bytes) -> list[Entry]:
    entries = []
    for line in table.split(b"\n")[:-1]:
        _, _, device, root, target, options, *rest = line.split(b" ")
        kind, writable = os.fsdecode(rest[rest.index(b"-") + 1]), options.startswith(b"rw")
        entries.append(Entry(device.decode(), unescape(root), unescape(target), writable, kind))
    return entries
