"""Finds the container that a process is in, and refuses one that cannot be contained.

Nothing here changes anything.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from miraged.containers import UNCONTAINABLE, group, interfaces, mounts
from miraged.errors import MiragedError
from miraged.evidence.records import Mount
from miraged.kernel import linux
from miraged.kernel.layout import MAX_CGROUP_LEVEL
from miraged.kernel.mountinfo import Entry
from miraged.paths import overlap
from miraged.text import text
from miraged.zones.cgroup import hierarchy

_NOT_STORAGE = {"cgroup", "cgroup2", "devpts", "devtmpfs", "mqueue", "proc", "sysfs"}
_SOCKET_TABLES = ("tcp", "tcp6", "udp", "udp6", "raw", "raw6")
_MAX_MOUNTS = 200


class Survey(NamedTuple):
    cgroup: Path
    netns: int  # Its inode.
    shared: list[str]  # The kinds of namespace that it has in common with the host.
    command: list[bytes]
    user: str
    mounts: list[Mount]


class _Process(NamedTuple):
    pid: int
    cgroup: Path
    net: int
    pids: int
    user: int


def namespace(pid: int | str, kind: str) -> int:
    return os.stat(f"/proc/{pid}/ns/{kind}").st_ino


def cgroup_of(pid: int | str) -> Path:
    return group.path_of(linux.cgroup_name(pid))


def holds_miraged(cgroup: Path) -> bool:
    zones = hierarchy() / "miraged"
    return overlap(cgroup, zones) or cgroup_of("self").is_relative_to(cgroup)


def _status(pid: int) -> dict[bytes, list[bytes]]:
    lines = Path(f"/proc/{pid}/status").read_bytes().split(b"\n")
    return {key: value.split() for key, _, value in (line.partition(b":") for line in lines)}


def _process(pid: int) -> _Process:
    return _Process(pid, cgroup_of(pid), *(namespace(pid, kind) for kind in ("net", "pid", "user")))


def _processes() -> Iterator[_Process]:
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            yield _process(pid)


def _pid_of(pidfd: int) -> int:
    fields = Path(f"/proc/self/fdinfo/{pidfd}").read_text().split()
    if "Pid:" not in fields:
        raise MiragedError("the request came without a process")
    pid = int(fields[fields.index("Pid:") + 1])
    if pid <= 0:
        raise ProcessLookupError
    return pid


def survey(pidfd: int, state_dir: Path, secrets: Iterable[Path]) -> Survey:
    """The pidfd is read before and after, so what was seen is not of a pid that was reused."""
    try:
        found = _survey(_process(_pid_of(pidfd)), state_dir, secrets)
        _pid_of(pidfd)
    except (FileNotFoundError, ProcessLookupError):
        raise MiragedError("the process has ended, or is out of the daemon's sight") from None
    return found


def _survey(first: _Process, state_dir: Path, secrets: Iterable[Path]) -> Survey:
    pid = first.pid
    if first.net == namespace("thread-self", "net"):
        raise MiragedError(
            f"process {pid} is in the host's network namespace, so it has no link of its own to "
            "filter. Start the container without --network host"
        )
    everyone, theirs = list(_processes()), mounts.read(pid)
    cgroup = _cgroup(first, everyone, theirs)
    inside = [process for process in everyone if process.cgroup.is_relative_to(cgroup)]
    _check_alone(first, cgroup, everyone)
    for process in inside:
        # A user namespace made inside the container gives no power over the container's own.
        if process.user in (first.user, namespace("self", "user")):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                _check_capabilities(process.pid)
    _check_sockets(inside)
    _check_mounts(pid, theirs, state_dir, secrets)
    with open(f"/proc/{pid}/ns/net", "rb") as netns:
        if faults := interfaces.read(netns.fileno()).faults:
            raise MiragedError(f"{faults[0]}, so miraged cannot filter it")
    kinds = ("mnt", "pid", "ipc", "user")
    return Survey(
        cgroup=cgroup,
        netns=first.net,
        shared=[kind for kind in kinds if namespace(pid, kind) == namespace("self", kind)],
        command=Path(f"/proc/{pid}/cmdline").read_bytes().removesuffix(b"\0").split(b"\0"),
        user=_status(pid)[b"Uid"][1].decode(),
        mounts=[
            Mount(text(os.fsencode(entry.root)), text(os.fsencode(entry.target)), entry.writable)
            for entry in theirs
            if entry.kind not in _NOT_STORAGE
            and entry.target.parts[1:2] not in [("proc",), ("sys",)]
        ][:_MAX_MOUNTS],
    )


def _cgroup(first: _Process, everyone: list[_Process], theirs: list[Entry]) -> Path:
    """The lowest that holds all of the container, and every cgroup that it could move to."""
    places = [first.cgroup]
    if first.pids != namespace("self", "pid"):
        places += (p.cgroup for p in everyone if (p.pids, p.net) == (first.pids, first.net))
    # Even through a read-only mount, clone3 can start a child in another cgroup.
    mounted = [entry for entry in theirs if entry.kind == "cgroup2"]
    if not _is_powerless(first.pid):
        places += (group.path_of(str(entry.root)) for entry in mounted)
    cgroup = Path(os.path.commonpath(places))
    if cgroup == hierarchy() or ".." in cgroup.parts:
        raise MiragedError(
            f"process {first.pid} is in the root cgroup, or has it mounted, so its cgroup "
            "is shared with the whole host. Give the container a cgroup v2 of its own"
        )
    if len(cgroup.relative_to(hierarchy()).parts) > MAX_CGROUP_LEVEL:
        raise MiragedError(f"{group.name_of(cgroup)} is more than {MAX_CGROUP_LEVEL} levels deep")
    if holds_miraged(cgroup):
        raise MiragedError(f"process {first.pid} shares a cgroup with miraged or one of its zones")
    return cgroup


def _check_alone(first: _Process, cgroup: Path, everyone: list[_Process]) -> None:
    host_user = namespace("self", "user")
    for other in everyone:
        if other.cgroup.is_relative_to(cgroup):
            nested = other.user not in (first.user, host_user)
            if other.net != first.net and not nested:
                raise MiragedError(
                    f"the cgroup {group.name_of(cgroup)} is shared: process {other.pid} is in it, "
                    "and in another network namespace. Give the container a cgroup of its own"
                )
        elif other.net == first.net and other.pid != os.getpid():
            raise MiragedError(
                f"the network namespace is shared with process {other.pid}, which is outside the "
                f"cgroup {group.name_of(cgroup)}, as in a pod. Give the container one of its own"
            )


def _check_capabilities(pid: int) -> None:
    status = _status(pid)
    held = int(status[b"CapPrm"][0], 16)
    if status[b"NoNewPrivs"] == [b"0"]:  # A setuid program would bring these back.
        held |= int(status[b"CapBnd"][0], 16)
    refused = UNCONTAINABLE
    if namespace(pid, "pid") == namespace("self", "pid"):
        refused = {**refused, 19: "CAP_SYS_PTRACE among the host's processes"}
    if names := [name for bit, name in refused.items() if held >> bit & 1]:
        raise MiragedError(
            f"process {pid} has {', '.join(names)}, with which it could undo the containment. "
            "Start the container without --privileged, and drop them"
        )


def _is_powerless(pid: int) -> bool:
    """Whether root's files are closed to it for good."""
    status = _status(pid)
    return (
        b"0" not in status[b"Uid"]
        and status[b"NoNewPrivs"] == [b"1"]
        and not int(status[b"CapPrm"][0], 16)
    )


def _check_sockets(inside: list[_Process]) -> None:
    """A socket that was handed in stays in the host's namespace, past every filter."""
    hosts: set[str] = set()
    for table in _SOCKET_TABLES:
        with contextlib.suppress(FileNotFoundError):
            rows = Path("/proc/thread-self/net", table).read_text().splitlines()[1:]
            hosts.update(f"socket:[{row.split()[9]}]" for row in rows)
    for process in inside:
        for fd in Path(f"/proc/{process.pid}/fd").glob("*"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if os.readlink(fd) in hosts:
                    raise MiragedError(
                        f"process {process.pid} holds a socket of the host's network as "
                        f"descriptor {fd.name}. Start the container without passing it in"
                    )


def _check_mounts(pid: int, theirs: list[Entry], state_dir: Path, secrets: Iterable[Path]) -> None:
    if found := mounts.runtime_socket(pid, theirs):
        raise MiragedError(
            f"a runtime's socket is mounted at {found}, and through it the container could start "
            "processes outside itself. Remove that mount"
        )
    if not _is_powerless(pid):
        mounts.refuse_root(theirs, state_dir)
    check_secrets(theirs, secrets)


def check_secrets(theirs: list[Entry], secrets: Iterable[Path]) -> None:
    for secret in secrets:
        if entry := mounts.exposing(theirs, secret):
            raise MiragedError(f"the mount at {entry.target} holds the secret {secret}")
