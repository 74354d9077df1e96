"""A file system of its own, for a zone with a limit on disk."""

import os
import subprocess
from pathlib import Path

from miraged.errors import MiragedError

_IMAGE = "disk.img"
_SMALLEST = 8 << 20


def _run(*argv: str) -> None:
    done = subprocess.run(
        argv, capture_output=True, text=True, env={"PATH": "/usr/sbin:/usr/bin"}, check=False
    )
    if done.returncode:
        raise MiragedError(f"cannot enforce limits.disk: {done.stderr.strip()}")


def make(scratch: Path, size: int) -> None:
    """A sparse file system of that size, which the zone's root and home are then put in."""
    if size < _SMALLEST:
        raise MiragedError(f"limits.disk must be at least {_SMALLEST >> 20} MiB")
    image = scratch / _IMAGE
    with image.open("xb") as file:
        file.truncate(size)
    features = "^has_journal,^resize_inode,sparse_super2"
    _run("mkfs.ext4", "-qF", "-m0", "-O", features, "-E", "nodiscard,num_backup_sb=0", str(image))


def mount(scratch: str) -> None:
    """Over the scratch folder, in the caller's mount namespace. The loop device goes with it."""
    if os.path.exists(image := f"{scratch}/{_IMAGE}"):
        _run("mount", "-n", "-o", "loop,discard,noinit_itable,nobarrier", image, scratch)
