"""Keeps a watched container that could send raw frames from running until it is attached.

The program is on a tracepoint, where only a pinned link outlives the daemon. So while anything is
watched, the state folder has a BPF file system mounted in it.
"""

import contextlib
import os
import signal
import struct
import subprocess
from collections.abc import Collection
from pathlib import Path

from miraged.containers.kit import Kit
from miraged.errors import MiragedError
from miraged.kernel import layout, libbpf, linux, programs

_FIELDS = [
    ("task_struct", "cred"),
    *(("cred", f"cap_{kind}") for kind in ("inheritable", "permitted", "bset")),
]


class Pause:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "watch"
        self._link: int | None = None
        self._offsets = b""

    def cover(self, kit: Kit, cgroups: Collection[int]) -> None:
        """Takes the place of an earlier daemon's program, with no moment between."""
        table, wanted = kit.maps["watched"], set(map(layout.ZONE_ID.pack, cgroups))
        present = set(table)
        for key in wanted - present:
            self._offsets = table[key] = self._offsets or _offsets()
        for key in present - wanted:
            table.discard(key)
        if wanted:
            self._pin(kit)
        else:
            self._lift()

    def _pin(self, kit: Kit) -> None:
        pin, draft = self._folder / "pause", self._folder / "draft"
        if self._link is not None and pin.exists():
            return
        if not self._folder.is_mount():
            self._folder.mkdir(exist_ok=True)
            linux.mount("bpf", str(self._folder), options="mode=700")
        if self._link is None:
            program = kit.programs[programs.PAUSE]
            self._link = libbpf.trace(program, b"sched_process_exec")
        draft.unlink(missing_ok=True)
        libbpf.call("bpf_obj_pin", self._link, bytes(draft))
        draft.rename(pin)

    def _lift(self) -> None:
        if self._link is not None:
            os.close(self._link)
            self._link = None
        if self._folder.is_mount():
            for name in ("pause", "draft"):  # Other namespaces may keep a copy of the mount.
                (self._folder / name).unlink(missing_ok=True)
            subprocess.run(["/bin/umount", "--lazy", self._folder], check=False)


def _offsets() -> bytes:
    if not (found := libbpf.kernel_offsets(_FIELDS)):
        raise MiragedError("`watch` needs a kernel with BTF (CONFIG_DEBUG_INFO_BTF)")
    return struct.pack("4I", *found)


def resume(pids: Collection[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            if not _has_begun(pid):
                os.kill(pid, signal.SIGCONT)


def _has_begun(pid: int) -> bool:
    """A paused process is as exec left it: one thread, no handler, and its first stack pointer.

    So there is no list of them to overflow, go stale or die with a daemon.
    """
    stat = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    threads, first_stack, handlers = (int(stat[field - 3]) for field in (20, 28, 34))
    if threads > 1 or handlers:
        return True
    try:
        call = Path(f"/proc/{pid}/syscall").read_text().split()
    except PermissionError:  # Yama may refuse even root, and none must stay paused for good.
        return False
    # One that runs may be on its way to the stop. If not, with no handler it notices nothing.
    return call != ["running"] and int(call[-2], 16) != first_stack
