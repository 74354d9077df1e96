"""Perf events, and which of them count last-level cache traffic on each maker's CPUs."""

import fcntl
import platform
import struct
from typing import NamedTuple

from miraged.kernel import linux, seccomp

_HARDWARE, _SOFTWARE, _CACHE, _RAW = 0, 1, 3, 4
_PINNED = 4
_PID_CGROUP, _FD_CLOEXEC = 4, 8
_ATTR_SIZE = 64
_ENABLE, _DISABLE = 0x2400, 0x2401


class Event(NamedTuple):
    kind: int
    config: int


class Counters(NamedTuple):
    references: Event
    misses: Event


CPU_CLOCK = Event(_SOFTWARE, 0)
PAGE_FAULTS = Event(_SOFTWARE, 2)
_GENERIC = Counters(Event(_HARDWARE, 2), Event(_HARDWARE, 3))


def counters_for(machine: str, cpuinfo: str) -> Counters | None:
    """The generic `cache-misses` is the last level on Intel alone: L2 on AMD, and L1 on Arm."""
    if machine == "aarch64":
        return Counters(Event(_CACHE, 2), Event(_CACHE, 2 | 1 << 16))  # Reads, and read misses.
    lines = (line.partition(":") for line in cpuinfo.split("\n\n")[0].split("\n"))
    cpu = {key.strip(): value.strip() for key, _, value in lines}
    if cpu.get("vendor_id") == "GenuineIntel":
        return _GENERIC
    if cpu.get("vendor_id") == "AuthenticAMD":
        # What misses L2 goes to the last level, and what is filled from memory has missed that.
        family, model = int(cpu["cpu family"]), int(cpu["model"])
        if family in (0x19, 0x1A):  # Zen 3 to 5.
            return Counters(_GENERIC.misses, Event(_RAW, 0x4844))
        if family == 0x17 and model >= 0x30:  # Zen 2.
            return Counters(_GENERIC.misses, Event(_RAW, 0x4843))
    return None


def host_counters() -> Counters | None:
    with open("/proc/cpuinfo") as cpuinfo:
        return counters_for(platform.machine(), cpuinfo.read(512))


def open_counter(event: Event, cpu: int) -> int:
    """Counts all that runs on the CPU. Pinned, so that it never takes turns with other events."""
    return _open(event, cpu, flags=_PINNED)


def open_timer(cgroup: int, cpu: int, nanoseconds: int) -> int:
    """Runs only while the cgroup, or one below it, is on the CPU."""
    return _open(CPU_CLOCK, cpu, period=nanoseconds, cgroup=cgroup)


def set_enabled(event: int, enabled: bool) -> None:
    fcntl.ioctl(event, _ENABLE if enabled else _DISABLE, 0)


def _open(event: Event, cpu: int, *, period: int = 0, flags: int = 0, cgroup: int = -1) -> int:
    attr = struct.pack("IIQQ16xQ16x", event.kind, _ATTR_SIZE, event.config, period, flags)
    how = _FD_CLOEXEC | (_PID_CGROUP if cgroup >= 0 else 0)
    call = "perf_event_open"
    return linux.syscall(call, seccomp.number(call), attr, cgroup, cpu, -1, how)
