"""Arms bpf/sensor.bpf.c on cgroups. These calls can wait for the kernel, so use a thread."""

import contextlib
import os
import struct
from dataclasses import dataclass, field
from typing import Literal

from miraged.kernel import libbpf, perf, topology
from miraged.kernel.programs import SENSOR_TRACEPOINTS, TICK, load_sensor

TICK_NS = 1_000_000

Kind = Literal["counters", "probe"]

_BPF_PERF_EVENT = 41


def available_counters() -> perf.Counters | None:
    """A virtual machine names its CPU whether or not it passes the counters on."""
    counters = perf.host_counters()
    try:
        for event in counters or ():
            os.close(perf.open_counter(event, min(os.sched_getaffinity(0))))
    except OSError:
        return None
    return counters


def diagnosis() -> list[str]:
    """For `doctor`."""
    if not os.path.exists(libbpf.BTF):
        lines = [f"no channel sensor: this kernel has no {libbpf.BTF}"]
    elif available_counters():
        lines = ["channel sensor: hardware counters of last-level references and misses"]
    else:
        lines = ["channel sensor: the BPF cache probe, as this host has no usable cache counters"]
    for level, caches in topology.caches().items():
        shared = [topology.format_cpus(cpus) for cpus in caches if len(cpus) > 1]
        who = f"shared by CPUs {' and by '.join(shared)}" if shared else "each CPU has its own"
        lines.append(f"L{level} cache: {who}")
    return lines


@dataclass
class _Armed:
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    timers: list[int] = field(default_factory=list)


class Sensor:
    """With no counters, cache traffic is measured by the probe."""

    def __init__(self, source: str, counters: perf.Counters | None) -> None:
        self.kind: Kind = "counters" if counters else "probe"
        settings = struct.pack("4I", bool(counters), *_task_offsets())
        self._loaded = load_sensor(source)
        self._loaded.maps["sensor"][bytes(4)] = settings
        self.ring_fd = self._loaded.maps["samples"].fd
        self._counters = counters
        self._shared = contextlib.ExitStack()  # What is needed while any cgroup is armed.
        self._armed: dict[int, _Armed] = {}

    def arm(self, cgroup: int) -> None:
        """Its samples, and those of the cgroups below it, carry its id. It starts with ticks."""
        cgroup_id, watched = os.fstat(cgroup).st_ino, self._loaded.maps["watched"]
        key = struct.pack("Q", cgroup_id)
        with contextlib.ExitStack() as undo:
            armed = self._armed[cgroup_id] = _Armed()
            undo.callback(self.disarm, cgroup_id)
            if len(self._armed) == 1:
                self._prepare()
            watched[key] = bytes(8)
            armed.held.callback(watched.discard, key)
            cookie = struct.pack("N24xQ", 40, cgroup_id)
            for cpu in topology.online():
                armed.timers.append(timer := perf.open_timer(cgroup, cpu, TICK_NS))
                armed.held.callback(os.close, timer)
                program = self._loaded.programs[TICK]
                link = libbpf.call("bpf_link_create", program, timer, _BPF_PERF_EVENT, cookie)
                armed.held.callback(os.close, link)
            undo.pop_all()

    def set_ticking(self, cgroup_id: int, ticking: bool) -> None:
        for timer in self._armed.get(cgroup_id, _Armed()).timers:
            perf.set_enabled(timer, ticking)

    def disarm(self, cgroup_id: int) -> None:
        self._armed.pop(cgroup_id, _Armed()).held.close()
        if not self._armed:
            self._shared.close()

    def close(self) -> None:
        for cgroup_id in list(self._armed):
            self.disarm(cgroup_id)
        self._loaded.close()

    def _prepare(self) -> None:
        maps = self._loaded.maps
        for name, event in self._counters._asdict().items() if self._counters else ():
            for cpu in topology.online():
                counter, key = perf.open_counter(event, cpu), struct.pack("I", cpu)
                try:
                    maps[name][key] = struct.pack("I", counter)
                finally:
                    os.close(counter)  # The map holds it.
                self._shared.callback(maps[name].discard, key)
        for name, point in SENSOR_TRACEPOINTS.items():
            link = libbpf.trace(self._loaded.programs[name], point)
            self._shared.callback(os.close, link)


def _task_offsets() -> tuple[int, int, int]:
    """Of a thread's sleeps, its time on a CPU, and its time on a run queue if that is counted."""
    task = "task_struct"
    found = libbpf.kernel_offsets(
        [(task, "nvcsw"), (task, "se"), ("sched_entity", "sum_exec_runtime")]
    )
    waited = libbpf.kernel_offsets([(task, "sched_info"), ("sched_info", "run_delay")])
    if not found:
        raise OSError("this kernel has no BTF, so sleeping cannot be told from waiting")
    return found[0], found[1] + found[2], sum(waited or ())
