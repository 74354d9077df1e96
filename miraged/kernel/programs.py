"""Which programs there are, and the sources of each set."""

import hashlib
from dataclasses import dataclass

from miraged.kernel import bytecode
from miraged.kernel.bytecode import Compiled
from miraged.paths import shipped

# bcc rewrites map calls in the main file only, so the files are joined, not included.
_HEADERS = ["types.h", "maps.h", "rules.h", "report.h", "call.h", "packet.h"]
SOURCES = [*_HEADERS, "dialers.h", "socket.bpf.c", "veth.bpf.c", "process.bpf.c"]

_SCHED_CLS, _PERF_EVENT, _CGROUP_SKB, _CGROUP_SOCK = 3, 7, 8, 9
_RAW_TRACEPOINT, _CGROUP_SOCK_ADDR = 17, 18

# By name: the program's type, and where on a cgroup it attaches.
CGROUP_HOOKS = {
    "miraged_create": (_CGROUP_SOCK, 2),
    "miraged_conn4": (_CGROUP_SOCK_ADDR, 10),
    "miraged_conn6": (_CGROUP_SOCK_ADDR, 11),
    "miraged_send4": (_CGROUP_SOCK_ADDR, 14),
    "miraged_send6": (_CGROUP_SOCK_ADDR, 15),
}
TRACEPOINTS = {"miraged_exec": b"sched_process_exec", "miraged_exit": b"sched_process_exit"}
VETH_FILTER = "miraged_veth"

_PROGRAMS = {
    **CGROUP_HOOKS,
    **dict.fromkeys(TRACEPOINTS, (_RAW_TRACEPOINT, 0)),
    VETH_FILTER: (_SCHED_CLS, 0),
}


# The sensor is loaded apart, when a cgroup is first busy, so that no start waits for it.
SENSOR_SOURCE = "sensor.bpf.c"
TICK = "miraged_tick"
SENSOR_TRACEPOINTS = {"miraged_switch": b"sched_switch", "miraged_glance": b"hrtimer_expire_entry"}

# So are the programs for other people's containers, which use the maps above as well as these.
CONTAINER_SOURCES = [
    *_HEADERS,
    "container.h",
    *(f"container_{part}.bpf.c" for part in ("socket", "veth", "watch")),
]
CONTAINER_HOOKS = {
    "miraged_ccreate": (_CGROUP_SOCK, 2),
    "miraged_cconn4": (_CGROUP_SOCK_ADDR, 10),
    "miraged_cconn6": (_CGROUP_SOCK_ADDR, 11),
    "miraged_csend4": (_CGROUP_SOCK_ADDR, 14),
    "miraged_csend6": (_CGROUP_SOCK_ADDR, 15),
    "miraged_crecv4": (_CGROUP_SOCK_ADDR, 19),
    "miraged_crecv6": (_CGROUP_SOCK_ADDR, 20),
}
OBSERVING_HOOKS = {
    "miraged_seecon4": (_CGROUP_SOCK_ADDR, 10),
    "miraged_seecon6": (_CGROUP_SOCK_ADDR, 11),
}
AUDIT_HOOKS = {
    **OBSERVING_HOOKS,
    "miraged_seesock": (_CGROUP_SOCK, 2),
    "miraged_seemsg4": (_CGROUP_SOCK_ADDR, 14),
    "miraged_seemsg6": (_CGROUP_SOCK_ADDR, 15),
}
HOLD, PAUSE = "miraged_hold", "miraged_pause"
SENT_FILTER, RECEIVE_FILTER, LOOPBACK_FILTER = "miraged_sent", "miraged_receive", "miraged_lo"

_CONTAINER_PROGRAMS = {
    **CONTAINER_HOOKS,
    **AUDIT_HOOKS,
    HOLD: (_CGROUP_SKB, 0),
    PAUSE: (_RAW_TRACEPOINT, 0),
    **dict.fromkeys((SENT_FILTER, RECEIVE_FILTER, LOOPBACK_FILTER), (_SCHED_CLS, 0)),
}


@dataclass
class Loaded(Compiled):
    digest: str  # It covers the two that are compiled later.
    sensor_source: str
    container_source: str


def by_attach_type(compiled: Compiled, hooks: dict[str, tuple[int, int]]) -> dict[int, int]:
    return {attach_type: compiled.programs[name] for name, (_, attach_type) in hooks.items()}


def _read(names: list[str]) -> str:
    return "".join((shipped("bpf") / name).read_text() for name in names)


def load() -> Loaded:
    source, sensor, container = map(_read, (SOURCES, [SENSOR_SOURCE], CONTAINER_SOURCES))
    compiled = bytecode.load(source, _PROGRAMS, {})
    digest = hashlib.sha256((source + sensor + container).encode()).hexdigest()
    return Loaded(compiled.maps, compiled.programs, digest, sensor, container)


def load_sensor(source: str) -> Compiled:
    traced = dict.fromkeys(SENSOR_TRACEPOINTS, (_RAW_TRACEPOINT, 0))
    return bytecode.load(source, {TICK: (_PERF_EVENT, 0), **traced}, {})


def load_containers(loaded: Loaded) -> Compiled:
    return bytecode.load(loaded.container_source, _CONTAINER_PROGRAMS, loaded.maps)
