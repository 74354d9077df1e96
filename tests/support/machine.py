"""What a sandbox could leave behind on the machine, as far as it belongs to one instance."""

import json
import os
from pathlib import Path

from miraged.paths import shipped
from miraged.zones import cgroup
from tests.support.instance import until

DEMO_DATA = shipped("bpf").parent / ".cache" / "demo"


def processes_with(needle):
    """The pids whose command line holds `needle`."""
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        try:
            found += [int(pid)] * (needle.encode() in Path(f"/proc/{pid}/cmdline").read_bytes())
        except OSError:
            continue
    return found


def cgroups_of(instance):
    """As (path, id), since another instance may take a freed slot at once."""
    names = [folder.name.split(".") for folder in instance.state.glob("zones/*")]
    return [(cgroup.hierarchy() / "miraged" / slot, int(number)) for _, _, slot, number in names]


def saved_of(instance, run):
    return json.loads((instance.state / f"sandboxes/{run}.json").read_bytes())


def cgroup_of(instance, run):
    slot = saved_of(instance, run)["zone"]["claim"].split(".")[2]
    return cgroup.hierarchy() / "miraged" / slot


def leftovers(instance, cgroups=()):
    def still_there(path, number):
        try:
            return path.stat().st_ino == number
        except FileNotFoundError:
            return False

    state = instance.state
    if instance.daemon:  # A service deletes behind its callers' backs.
        until(lambda: not any(state.glob("trash/*")))
    mounts = [m for m in Path("/proc/mounts").read_text().split("\n") if str(instance.folder) in m]
    return [
        *state.glob("zones/*"),
        *state.glob("trash/*"),
        *state.glob("sandboxes/*"),
        *state.glob("caches/own.*"),
        *state.glob("*.sock"),
        *processes_with(str(state)),
        *mounts,
        *(path for path, number in cgroups if still_there(path, number)),
    ]
