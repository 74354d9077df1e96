"""Holding, locking, measuring and deleting a folder."""

import contextlib
import fcntl
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[int]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def locked(folder: Path, how: int = fcntl.LOCK_EX) -> Iterator[int]:
    with opened(folder) as fd:
        fcntl.flock(fd, how)
        yield fd


def disk_usage(folder: Path) -> int:
    done = subprocess.run(["/usr/bin/du", "-sxB1", folder], capture_output=True, check=False)
    return int(done.stdout.partition(b"\t")[0] or 0)


def delete(folder: Path) -> None:
    """By rm, which copes with any depth that an agent can nest folders to."""
    subprocess.run(["/bin/rm", "-rf", "--one-file-system", "--", folder], check=False)
