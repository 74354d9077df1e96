import os
import subprocess
import sys

import numpy as np
import pytest

from miraged.detect import samples as s
from miraged.kernel import libbpf, perf, sensors, topology
from miraged.zones.cgroup import hierarchy

BUSY = "import mmap, time\nend = time.process_time() + 0.3\nwhile time.process_time() < end: {}"
FAULTING = BUSY.format("mmap.mmap(-1, 1 << 20).write(bytes(1 << 20))")
PING_PONG = """import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
there, back = os.pipe(), os.pipe()
read, write = (there[0], back[1]) if os.fork() else (back[0], there[1])
os.write(there[1], b".") if write == there[1] else None
for _ in range(20_000): os.write(write, os.read(read, 1))
"""


@pytest.fixture
def cgroup():
    (path := hierarchy() / f"miraged-test-{os.getpid()}" / "child").mkdir(parents=True)
    yield path.parent
    path.rmdir()
    path.parent.rmdir()


@pytest.fixture
def sense(enforcer, cgroup):
    """Runs Python below an armed cgroup, and returns the samples of each piece of code."""

    def run(counters, *codes, ticking=True):
        sensor, seen, found = sensors.Sensor(enforcer.loaded.sensor_source, counters), [], []
        ring, fd = libbpf.Ring(sensor.ring_fd, seen.append), os.open(cgroup, os.O_RDONLY)
        try:
            sensor.arm(fd)
            sensor.set_ticking(cgroup.stat().st_ino, ticking)
            for code in codes:
                join = f'echo 0 > {cgroup}/child/cgroup.procs && exec "$@"'
                subprocess.run(["sh", "-c", join, "-", sys.executable, "-Sc", code], check=True)
                ring.drain()
                found.append(np.frombuffer(b"".join(seen), s.SAMPLE))
                seen.clear()
        finally:
            ring.close()
            sensor.close()
            os.close(fd)
        return found

    return run


def only(kind, samples):
    return samples[samples["kind"] == kind]


def test_samples_follow_cpu_time_and_stop_while_a_cgroup_sleeps(sense, cgroup):
    busy, asleep = sense(None, BUSY.format("pass"), "import time; time.sleep(0.5)")
    used_ms = int((cgroup / "cpu.stat").read_text().split()[1]) / 1000
    ticks, glances = only(s.TICK, busy), only(s.GLANCE, busy)
    assert 100 < len(ticks) < len(ticks) + len(only(s.TICK, asleep)) + 1 < used_ms * 1.3
    assert len(ticks) / 8 < len(glances) < len(ticks)
    assert np.diff(np.sort(asleep["time"])).max() > 0.49e9
    assert set(busy["cgroup"]) == {cgroup.stat().st_ino}
    assert np.median(ticks["traffic"]) > 0 and np.median(glances["traffic"]) > 0


def test_without_ticks_a_cgroup_is_still_glanced_at_and_no_other_is(sense, cgroup):
    with subprocess.Popen([sys.executable, "-Sc", BUSY.format("pass")]) as outsider:
        [busy] = sense(None, BUSY.format("pass"), ticking=False)
    assert not len(only(s.TICK, busy)) and len(only(s.GLANCE, busy)) > 10
    assert outsider.pid not in busy["thread"]


def test_a_switch_tells_a_thread_that_sleeps_from_one_that_is_preempted(sense):
    [samples] = sense(None, "import time\nfor _ in range(97): time.sleep(0.002)")
    sleeps = samples[samples["flags"] & s.ASLEEP > 0]
    assert len(sleeps) >= 97 and set(np.diff(sleeps["sleeps"][-90:-10])) == {1}
    assert (np.diff(sleeps["ran"][-90:-10].astype(int)) > 0).all()


def test_a_cgroup_that_switches_without_pause_cannot_fill_the_ring_buffer(sense):
    [samples] = sense(None, PING_PONG)
    switches = only(s.SWITCH, samples)
    assert switches["sleeps"].max() > 5000
    assert len(switches) < np.ptp(switches["time"]) / 250_000 * 1.1 + 20


@pytest.mark.parametrize(("kind", "steps"), [(s.TICK, 1), (s.GLANCE, s.GLANCE_STEPS)])
def test_counters_are_credited_to_the_cgroup_that_ran(sense, kind, steps):
    """Software events take the path that a hardware counter's would, on any machine."""
    counters = perf.Counters(references=perf.CPU_CLOCK, misses=perf.PAGE_FAULTS)
    calm, faulting = (
        only(kind, samples[samples["flags"] & s.ALONE > 0])
        for samples in sense(counters, BUSY.format("1"), FAULTING)
    )
    assert np.median(calm["traffic"]) == pytest.approx(steps * sensors.TICK_NS, rel=0.2)
    assert np.median(calm["misses"]) == 0 and faulting["misses"].mean() > 1


@pytest.mark.parametrize(
    ("machine", "maker", "family", "model", "misses"),
    [
        ("x86_64", "GenuineIntel", 6, 143, (0, 3)),
        ("x86_64", "AuthenticAMD", 26, 2, (4, 0x4844)),
        ("x86_64", "AuthenticAMD", 23, 49, (4, 0x4843)),
        ("x86_64", "AuthenticAMD", 23, 1, None),
        ("aarch64", "", 0, 0, (3, 0x10002)),
    ],
)
def test_each_maker_gets_its_last_level_event(machine, maker, family, model, misses):
    cpuinfo = f"vendor_id\t: {maker}\ncpu family\t: {family}\nmodel\t\t: {model}\nmodel name\t: x"
    counters = perf.counters_for(machine, cpuinfo)
    assert (counters and counters.misses) == misses


def test_the_last_level_comes_from_the_hosts_topology(tmp_path):
    (tmp_path / "online").write_text("0-2,5\n")
    assert topology.last_level(tmp_path) == [[0, 1, 2, 5]]
    for cpu, shared in {0: "0-1,5", 1: "0-1,5", 2: "2", 5: "0-1,5"}.items():
        for index, values in enumerate([("Data", 1, cpu), ("Unified", 3, shared)]):
            (folder := tmp_path / f"cpu{cpu}/cache/index{index}").mkdir(parents=True)
            for name, value in zip(("type", "level", "shared_cpu_list"), values, strict=True):
                (folder / name).write_text(f"{value}\n")
    assert list(map(topology.format_cpus, topology.last_level(tmp_path))) == ["0-1,5", "2"]
