"""A zone's users, and how its ids map to the host's."""

import os
import resource
import signal
from pathlib import Path
from typing import NamedTuple

from miraged.errors import MiragedError
from miraged.kernel import linux
from miraged.zones import untrusted
from miraged.zones.forking import close_all_but, fork

IDS = 65536  # For each zone.


class User(NamedTuple):
    name: str
    uid: int
    gid: int
    home: str
    groups: list[int]


def _table(path: str, columns: int) -> list[list[str]]:
    rows = (line.split(":") for line in untrusted.read(path).decode(errors="replace").split("\n"))
    return [row for row in rows if len(row) >= columns and row[2].isdecimal()]


def _id(text: str, what: str) -> int:
    if not text.isdecimal():
        raise MiragedError(f"the sandbox has no {what} {text!r}; give a name it has, or a number")
    if int(text) >= IDS:
        raise MiragedError(f"{what} {text} is past the sandbox's last id, {IDS - 1}")
    return int(text)


def resolve(spec: str) -> User:
    """USER[:GROUP], by the current root's files. Not by NSS, which would load the zone's code."""
    wanted, _, group = spec.partition(":")
    wanted = "0" if wanted == "root" else wanted
    row = next((r for r in _table("/etc/passwd", 6) if wanted in (r[0], r[2])), None)
    home = "/root" if wanted == "0" else f"/home/{wanted}"
    name, _, uid, gid, _, home, *_ = row or [wanted, "", wanted, wanted, "", home]
    groups = _table("/etc/group", 4)
    if group:
        gid = next((r[2] for r in groups if r[0] == group), group)
    member_of = [int(r[2]) for r in groups if name in r[3].split(",") and int(r[2]) < IDS]
    return User(name, _id(uid, "user"), _id(gid, "group"), home or "/", member_of)


def _id_map(first_id: int, on_disk: int, inside: int) -> str:
    """Every id stands for itself, except that `on_disk` and `inside` change places."""
    swapped = {inside: on_disk, on_disk: inside}
    lines = [f"{a} {first_id + b} 1" for a, b in swapped.items() if b < IDS]
    low = 0
    for cut in [*sorted(n for n in swapped if n < IDS), IDS]:
        if cut > low:
            lines.append(f"{low} {first_id + low} {cut - low}")
        low = cut + 1
    return "\n".join(lines)


def new_namespace(
    first_id: int,
    owner: tuple[int, int] = (0, 0),
    seen_as: tuple[int, int] = (0, 0),
    tasks: int | None = None,
) -> int:
    """A user namespace over the zone's ids. As a mount's idmap, it shows `owner` as `seen_as`.

    The kernel keeps the RLIMIT_NPROC of a namespace's maker, unless its real uid is root, as a cap
    on the tasks of all the namespace's users together. Nothing can change it afterwards.
    """
    hold, release = os.pipe()

    def wait() -> None:
        close_all_but([hold])
        os.read(hold, 1)

    # The kernel charges a namespace's inotify instances and the like to its maker as well, so
    # that must not be the host's root.
    linux.prctl(linux.PR_SET_SECUREBITS, linux.SECBIT_NO_SETUID_FIXUP)
    soft, hard = resource.getrlimit(resource.RLIMIT_NPROC)
    if tasks:
        most = tasks if hard == resource.RLIM_INFINITY else min(tasks, hard)
        resource.setrlimit(resource.RLIMIT_NPROC, (most, hard))
    os.setresuid(first_id if tasks else 0, first_id, 0)
    try:
        pid = fork(wait, flags=linux.CLONE_NEWUSER)
    finally:
        os.setresuid(0, 0, 0)
        resource.setrlimit(resource.RLIMIT_NPROC, (soft, hard))
        linux.prctl(linux.PR_SET_SECUREBITS, 0)
    try:
        Path(f"/proc/{pid}/uid_map").write_text(_id_map(first_id, owner[0], seen_as[0]))
        Path(f"/proc/{pid}/gid_map").write_text(_id_map(first_id, owner[1], seen_as[1]))
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)  # Until then it counts against the cap.
        os.close(hold)
        os.close(release)
