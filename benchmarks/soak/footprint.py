"""What the daemon holds. The soak has a cgroup tree of its own, so all that is there counts."""

import contextlib
import glob
import os
import re
import secrets
import subprocess
import sys
from collections.abc import Callable, Iterator
from multiprocessing import Process
from pathlib import Path

from miraged.kernel import libbpf, linux
from miraged.zones.cgroup import hierarchy
from tests.support.instance import until

_ROOT = Path("/sys/fs/cgroup")
_MOUNTS = f"mount --make-rprivate /; umount -R {_ROOT}; mount -t cgroup2 none {_ROOT}"
_BPF_OBJECT = re.compile(r"^(map|prog|link)_id:\s+(\d+)", re.MULTILINE)
_HASH, _TRIE = "1", "11"


def apart(work: Callable[[], None]) -> None:
    """Works in a child that sees no other cgroup or mount come and go, and exits as it does."""
    own = hierarchy() / f"miraged-soak-{secrets.token_hex(4)}"

    def enter() -> None:
        (own / "cgroup.procs").write_text("0")
        linux.unshare(linux.CLONE_NEWCGROUP | linux.CLONE_NEWNS)
        subprocess.run(["sh", "-ec", _MOUNTS], check=True)
        hierarchy.cache_clear()
        (_ROOT / "soak").mkdir()
        (_ROOT / "soak/cgroup.procs").write_text("0")
        work()

    own.mkdir()
    try:
        (child := Process(target=enter)).start()
        child.join()
    finally:
        (own / "cgroup.kill").write_text("1")
        until(lambda: "populated 0" in (own / "cgroup.events").read_text())
        for folder, _, _ in os.walk(own, topdown=False):
            os.rmdir(folder)
    sys.exit(child.exitcode)


def processes() -> list[int]:
    """All but this one and the analyst, which comes and goes with the load."""
    pids = (int(pid) for file in _ROOT.rglob("cgroup.procs") for pid in file.read_text().split())
    return [
        pid
        for pid in pids
        for command in _each([pid], "cmdline", Path.read_text)
        if command and pid != os.getpid() and "analyst" not in command
    ]


def _each(pids: list[int], pattern: str, read: Callable[[Path], str]) -> Iterator[str]:
    for pid in pids:
        for path in map(Path, glob.glob(f"/proc/{pid}/{pattern}")):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                yield read(path)


class Footprint:
    def __init__(self) -> None:
        self._bpf: set[tuple[str, int]] = set()

    def note(self, pid: int) -> None:
        """Before a daemon dies, so that a BPF object which outlives it is known for its own."""
        for info in _each([pid], "fdinfo/*", Path.read_text):
            self._bpf |= {(kind, int(number)) for kind, number in _BPF_OBJECT.findall(info)}

    def counts(self) -> dict[str, int]:
        pids = processes()
        for pid in pids:
            self.note(pid)
        self._bpf = set(filter(_exists, self._bpf))
        held = list(_each(pids, "fd/*", os.readlink))
        spaces = {*_each(pids, "task/*/ns/*", os.readlink)}
        spaces |= {name for name in held if re.match(r"(?!socket|pipe)\w+:\[\d", name)}
        return {
            "processes": len(pids),
            "descriptors": len(held),
            "namespaces": len(spaces),
            "mounts": len(Path("/proc/mounts").read_text().splitlines()),
            "cgroups": len(list(_ROOT.rglob("cgroup.procs"))),
            "BPF objects": len(self._bpf),
            "BPF map entries": sum(_entries(number) for kind, number in self._bpf if kind == "map"),
        }


def _exists(bpf: tuple[str, int]) -> bool:
    try:
        os.close(libbpf.call(f"bpf_{bpf[0]}_get_fd_by_id", bpf[1]))
    except FileNotFoundError:
        return False
    return True


def _entries(number: int) -> int:
    """Of a map that evicts nothing by itself."""
    table = libbpf.Map.by_id(number)
    try:
        kind = (
            Path(f"/proc/self/fdinfo/{table.fd}").read_text().partition("map_type:")[2].split()[0]
        )
        return len(list(table)) if kind in (_HASH, _TRIE) else 0
    finally:
        os.close(table.fd)
