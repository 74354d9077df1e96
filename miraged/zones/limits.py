"""Limits on a zone's memory, CPU, processes and disk."""

import contextlib
import os
from pathlib import Path

from miraged.errors import MiragedError
from miraged.policy.model import Limits
from miraged.zones import cores, disk
from miraged.zones.cgroup import Cgroup, hierarchy

DEFAULT_PIDS = 8192

_PERIOD = 100_000
_CONTROLLERS = {"memory": "memory", "pids": "pids", "cpus": "cpu", "cores": "cpuset"}


def default_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def most_tasks(pids: int | None) -> int:
    """bubblewrap and the init are miraged's own."""
    return min((pids or DEFAULT_PIDS) + 2, 1 << 22)


def _words(path: Path) -> list[str]:
    return path.read_text().split()


def _delegate(cgroup: Cgroup, key: str, *, asked: bool) -> bool:
    """Turns a controller on for zones. Above miraged's own cgroup, only if a policy needs it."""
    name, parent = _CONTROLLERS[key], cgroup.path.parent
    if name not in _words(cgroup.path / "cgroup.controllers"):
        with contextlib.suppress(OSError):
            if asked and name in _words(hierarchy() / "cgroup.controllers"):
                (hierarchy() / "cgroup.subtree_control").write_text(f"+{name}")
            if name in _words(parent / "cgroup.controllers"):
                (parent / "cgroup.subtree_control").write_text(f"+{name}")
    present = name in _words(cgroup.path / "cgroup.controllers")
    if asked and not present:
        raise MiragedError(
            f"the policy sets limits.{key}, and this host's cgroup v2 has no {name} controller: "
            "boot with systemd.unified_cgroup_hierarchy=1, or take the limit out"
        )
    return present


def available() -> list[str]:
    """The keys that this host can enforce."""
    present = _words(hierarchy() / "cgroup.controllers")
    return [key for key, name in _CONTROLLERS.items() if name in (*present, "pids")] + ["disk"]


def apply(cgroup: Cgroup, scratch: Path, limits: Limits) -> dict[str, str]:
    """Returns each limit that now holds, in words."""
    held = {}
    if _delegate(cgroup, "memory", asked=bool(limits.memory)):
        memory = limits.memory or default_memory()
        (cgroup.path / "memory.max").write_text(str(memory))
        if (swap := cgroup.path / "memory.swap.max").exists():
            swap.write_text("0")
        held["memory"] = f"{memory} bytes"
    if _delegate(cgroup, "pids", asked=False):
        (cgroup.path / "pids.max").write_text(str(most_tasks(limits.pids)))
    held["pids"] = str(limits.pids or DEFAULT_PIDS)  # The zone's user namespace holds it anyway.
    if limits.cpus and _delegate(cgroup, "cpus", asked=True):
        (cgroup.path / "cpu.max").write_text(f"{round(limits.cpus * _PERIOD)} {_PERIOD}")
        held["cpus"] = f"{limits.cpus:g}"
    if limits.cores and _delegate(cgroup, "cores", asked=True):
        cores.reserve(cgroup.path, limits.cores)
        cores.rearrange(cgroup.path.parent)
        held["cores"] = str(limits.cores)
    if limits.disk:
        disk.make(scratch, limits.disk)
        held["disk"] = f"{limits.disk} bytes"
    return held
