"""Reads a file that an agent or an image may have made."""

import os
from pathlib import Path

MAX_FILE = 8 << 20


def read(path: str | Path) -> bytes:
    """It may be missing, endless or a pipe. Empty if it cannot be read."""
    try:
        with open(path, "rb", opener=lambda at, flags: os.open(at, flags | os.O_NONBLOCK)) as file:
            return file.read(MAX_FILE) or b""
    except OSError:
        return b""
