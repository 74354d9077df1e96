"""What this host can enforce and sense. Each check tries the real thing, and leaves nothing."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from miraged import client
from miraged.containers.watch import Watches
from miraged.daemon import config
from miraged.daemon.sandbox import Saved
from miraged.errors import MiragedError, describe
from miraged.kernel import layout, libbpf, programs, seccomp, sensors
from miraged.policy.model import Limits
from miraged.zones import cgroup, limits, network, proxy, tools

OLDEST_KERNEL = (6, 1)
MIN_FREE = 1 << 30

_STOCK_PORT = 3142
_LISTENING = "0A"


class Finding(NamedTuple):
    state: Literal["ok", "warn", "FAIL"]
    subject: str
    detail: str


def _root() -> str:
    client.require_root()
    return "running as root"


def _kernel() -> str:
    release = os.uname().release
    if tuple(int(part) for part in release.replace("-", ".").split(".")[:2]) < OLDEST_KERNEL:
        raise MiragedError(f"{release} is too old: miraged needs Linux 6.1")
    return release


def _seccomp() -> str:
    return f"a filter of {len(seccomp.base_filter()) // 8} instructions compiles"


def _programs() -> str:
    loaded = programs.load()
    netns = network.new_namespace()
    network.Link(netns, 100, loaded.programs[programs.VETH_FILTER]).close()
    os.close(netns)
    return f"{len(loaded.programs)} programs load, digest {loaded.digest[:16]}"


def _commands() -> str:
    if not libbpf.kernel_offsets(layout.OFFSET_FIELDS):
        raise MiragedError("the kernel has no BTF, so records name a process but not its arguments")
    return "records hold command lines"


def _proxy() -> str:
    proxy.require_apt_cacher()
    for table in Path("/proc/net").glob("tcp*"):
        for row in map(str.split, table.read_text().split("\n")[1:-1]):
            if row[1].endswith(f":{_STOCK_PORT:04X}") and row[3] == _LISTENING:
                raise MiragedError(
                    f"something listens on port {_STOCK_PORT}. If it is the stock service, which "
                    "fetches for anyone: systemctl mask --now apt-cacher-ng"
                )
    return "installed, and its stock service is not listening"


def _limits() -> str:
    if missing := [key for key in Limits.__struct_fields__ if key not in limits.available()]:
        raise MiragedError(
            f"cgroup v2 has no controller for {', '.join(missing)}, so a sandbox may use "
            "as much as it likes: boot with systemd.unified_cgroup_hierarchy=1"
        )
    return "each can be enforced"


def _existing(folder: Path) -> Path:
    return next(filter(Path.exists, [folder, *folder.parents]))


def _space(state_dir: Path) -> str:
    found = os.statvfs(_existing(state_dir))
    free = found.f_bavail * found.f_frsize
    if free < MIN_FREE:
        raise MiragedError(f"only {free >> 20} MiB are free for {state_dir}: make room")
    return f"{free >> 30} GiB free for {state_dir}"


def _sandbox(state_dir: Path) -> str:
    """On the state folder's file system, which must take an overlay and idmapped mounts."""
    with tempfile.TemporaryDirectory(prefix="doctor-", dir=_existing(state_dir.parent)) as folder:
        (work := Path(folder, "work")).mkdir()
        (settings := Path(folder, "config.yaml")).write_text("{}")
        command = [
            "run",
            "--state-dir",
            f"{folder}/state",
            "--mount",
            f"{work}:/w:rw",
            "--",
            "true",
        ]
        done = subprocess.run(
            [sys.executable, "-m", "miraged", *command],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env={"MIRAGED_CONFIG": str(settings)},
            check=False,
        )
    if done.returncode:
        raise MiragedError(done.stderr.strip().split("\n")[-1].removeprefix("miraged: "))
    return "a command ran in a sandbox with a writable mount"


def _settings(state_dir: Path) -> str:
    witnesses = len(config.load(state_dir).witnesses.servers)
    return (
        f"{witnesses} witnesses" if witnesses else "no witnesses, so evidence is host-signed only"
    )


def _daemon(state_dir: Path) -> str:
    with contextlib.suppress(PermissionError):
        if daemon := client.try_connect(state_dir):
            daemon.close()
            return f"up, as pid {daemon.hello.pid}"
    return "not up; `run` starts one when it needs one"


def holdings(state_dir: Path) -> Iterator[str]:
    """What would stay in the kernel, with nothing to end it, if miraged were removed."""
    names = []
    for path in state_dir.glob("sandboxes/*.json"):
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):  # As a daemon would.
            saved = msgspec.json.decode(path.read_bytes(), type=Saved)
            if not saved.container or saved.container.mode != "observe":
                names.append(saved.request.name)
    if names:
        yield f"still has sandboxes ({', '.join(sorted(names))}): kill or detach each"
    if watched := ", ".join(sorted(Watches(state_dir).names)):
        yield f"still watches {watched}: take `watch` out of the settings, and reload"


def examine(state_dir: Path) -> Iterator[Finding]:
    needed: dict[str, Callable[[], object]] = {
        "privilege": _root,
        "kernel": _kernel,
        "cgroup v2": cgroup.hierarchy,
        "bubblewrap": lambda: tools.find("bwrap"),
        "init": lambda: tools.find("catatonit"),
        "seccomp": _seccomp,
        "BPF": _programs,
        "settings": lambda: _settings(state_dir),
        "sandbox": lambda: _sandbox(state_dir),
    }
    wanted: dict[str, Callable[[], object]] = {
        "apt-cacher-ng": _proxy,
        "processes": _commands,
        "limits": _limits,
        "sensors": lambda: "; ".join(sensors.diagnosis()),
        "disk": lambda: _space(state_dir),
        "daemon": lambda: _daemon(state_dir),
    }
    for subject, check in (needed | wanted).items():
        if os.geteuid() != 0 and subject in ("BPF", "sandbox", "settings", "daemon"):
            yield Finding("warn", subject, "not tried, for want of root")
            continue
        try:
            yield Finding("ok", subject, str(check()))
        except (MiragedError, OSError) as error:
            yield Finding("FAIL" if subject in needed else "warn", subject, describe(error))
