"""Refuses an `exec` whose process could undo the containment of a wrapped container."""

import contextlib
import json
import os
import re
import socket
from pathlib import Path

from miraged.containers import mounts, spec
from miraged.containers.profile import Json
from miraged.containers.runc import Call
from miraged.errors import MiragedError
from miraged.kernel import linux


def from_flags(call: Call, first: Json) -> Json:
    """Only what bears on its power. Its other capabilities are those that passed at `start`."""
    process = {**first, "capabilities": {"permitted": call.values("cap", "c")}}
    if uid := call.value("user", "u").partition(":")[0]:
        process["user"] = {"uid": int(uid) if uid.isdecimal() else 0}
    if call.values("no-new-privs"):
        process["noNewPrivileges"] = call.flag("no-new-privs")
    return process


def check(call: Call, first: Json, process: Json) -> None:
    """The daemon's survey saw only the first process."""
    spec.check_capabilities(held := spec.capabilities(process))
    if not process.get("noNewPrivileges") and "bounding" not in (process.get("capabilities") or {}):
        held += spec.capabilities(first)  # runc gives it the container's, and root can take them.
    if "CAP_SYS_PTRACE" in map(str.upper, held) and os.path.samefile(
        f"/proc/{_pid(call)}/ns/pid", "/proc/self/ns/pid"
    ):
        raise MiragedError(
            "with CAP_SYS_PTRACE among the host's processes, a process could undo the containment"
        )
    if spec.is_powerless(first) and not spec.is_powerless(process):
        _check_mounts(_pid(call), call.state_dir)
    if any(".." in re.split("[:/]", name) for name in call.values("cgroup")):
        raise MiragedError("--cgroup could lead outside the container's; name one without `..`")
    _check_descriptors(call)


def _check_mounts(pid: int, state_dir: Path) -> None:
    """Those that the survey allows only to a process that root's files are closed to."""
    theirs = mounts.read(pid)
    own = linux.cgroup_name(pid)
    instead = "exec as a user other than root, with no capabilities and no new privileges"
    mounts.refuse_root(theirs, state_dir, instead)
    for entry in theirs:
        if entry.kind == "cgroup2" and not entry.root.is_relative_to(own):
            raise MiragedError(f"the mount at {entry.target} leads out of its cgroup; {instead}")


def _check_descriptors(call: Call) -> None:
    """A socket stays in the namespace that it was made in, past every filter."""
    counts = call.value("preserve-fds"), os.environ.get("LISTEN_FDS", "")
    end = 3 + sum(int(count) for count in counts if count.isdecimal())
    start = 0 if call.flag("detach", "d") else 3  # In the foreground, runc relays stdio by pipes.
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            family = (passed := socket.socket(fileno=fd)).family
            passed.detach()
            if start <= fd < end and family in (socket.AF_INET, socket.AF_INET6):
                raise MiragedError(f"descriptor {fd} is a network socket; exec without passing it")


def _pid(call: Call) -> int:
    state = call.ask("state", call.container)
    if state.returncode or not (pid := json.loads(state.stdout)["pid"]):
        raise MiragedError(f"the container {call.container} is not running")
    return int(pid)
