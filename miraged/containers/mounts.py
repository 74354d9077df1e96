"""What of the host a container's mounts expose."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from miraged.errors import MiragedError
from miraged.kernel import mountinfo, visit
from miraged.kernel.mountinfo import Entry
from miraged.paths import CACHE_DIR

# Whoever can talk to one of these can start a process outside the container.
_RUNTIME_SOCKETS = [
    Path("/run", name)
    for name in (
        "buildkit/buildkitd.sock",
        "containerd/containerd.sock",
        "cri-dockerd.sock",
        "crio/crio.sock",
        "docker.sock",
        "podman/podman.sock",
    )
]
_NAMES = {path.name for path in _RUNTIME_SOCKETS}
_SYSTEMD = [Path("/run/systemd/private"), Path("/run/dbus/system_bus_socket")]


def _table(pid: int | str) -> bytes:
    """From the namespace's own root: a process that has called chroot lists only what it sees."""
    with open(f"/proc/{pid}/ns/mnt", "rb") as namespace, contextlib.ExitStack() as stack:
        stack.callback(os.close, proc := os.open("/proc", os.O_PATH))
        look = partial(os.open, "thread-self/mountinfo", os.O_RDONLY, dir_fd=proc)
        with open(visit.among_mounts(namespace.fileno(), look), "rb") as table:
            return table.read()


def read(pid: int | str) -> list[Entry]:
    return mountinfo.parse(_table(pid))


def exposing(theirs: list[Entry], path: Path, *, or_part: bool = False) -> Entry | None:
    """The mount through which a path of the host's shows, whether or not it exists yet."""
    path = path.resolve()
    holders = [entry for entry in read("self") if path.is_relative_to(entry.target)]
    holder = max(reversed(holders), key=lambda entry: len(entry.target.parts))
    inner = holder.root / path.relative_to(holder.target)
    for entry in theirs:
        if entry.device == holder.device and (
            inner.is_relative_to(entry.root) or (or_part and entry.root.is_relative_to(inner))
        ):
            return entry
    return None


def refuse_root(theirs: list[Entry], state_dir: Path, instead: str = "") -> None:
    """Raises if these mounts are safe only for a process that root's files are closed to."""
    if entry := exposing(theirs, state_dir, or_part=True):
        raise MiragedError(
            f"the mount at {entry.target} overlaps {state_dir}, which holds the signing key. "
            f"Mount less, or {instead or 'use another --state-dir'}"
        )
    if entry := exposing([each for each in theirs if each.writable], CACHE_DIR, or_part=True):
        raise MiragedError(
            f"the mount at {entry.target} overlaps {CACHE_DIR}, which holds code for the kernel. "
            f"Mount less, or {instead or 'read-only'}"
        )


def _listening() -> Iterator[Path]:
    for line in Path("/proc/thread-self/net/unix").read_bytes().split(b"\n"):
        path = Path(os.fsdecode(line.split(None, 7)[-1] if line else b""))
        if path.is_absolute() and path.name in _NAMES:
            yield path


def runtime_socket(pid: int, theirs: list[Entry]) -> Path | None:
    """Where in the container a runtime's socket is mounted, alone or inside a folder."""
    for entry in theirs:
        if entry.root.name in _NAMES:
            return entry.target
        for inside in (entry.target, *(entry.target / name for name in _NAMES)):
            if inside.name in _NAMES and Path(f"/proc/{pid}/root{inside}").is_socket():
                return inside
    for path in {*_RUNTIME_SOCKETS, *_SYSTEMD, *_listening()}:
        if path.exists() and (found := exposing(theirs, path)):
            return found.target
    return None
