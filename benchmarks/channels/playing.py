"""Plays scenes in real sandboxes under a real daemon, and notes what it said of each."""

import contextlib
import shlex
import tempfile
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path

import msgspec

from benchmarks.channels import link
from benchmarks.channels.scenes import HONEST, Scene
from benchmarks.common import workplace
from tests.support.instance import Instance, select
from tests.support.machine import cgroup_of

_LEAD_IN = 0.8
_BASELINE_NS = 170  # The highest threshold that every cache sender of the tuning half passed.
_QUOTA = "30000"
_CPU_V1 = Path("/sys/fs/cgroup/cpu")


class Part(msgspec.Struct):
    role: str  # sender, receiver, or the name of some honest work.
    flagged: float | None  # The seconds until its first alert above a notice.
    critical: bool
    heavy: bool  # Over the threshold, which is the baseline.
    thin: bool
    cpu_seconds: float


class Outcome(msgspec.Struct):
    scene: Scene
    sensor: str
    error_rate: float
    parts: list[Part]


def scripts(scene: Scene, start: float) -> tuple[link.Link | None, list[tuple[str, str]]]:
    """Each sandbox's role and shell script."""
    ends, cast, beat = None, [], ""
    if scene.channel:
        ends = link.Link(scene.channel, scene.seconds, scene.seed, int(start * 1e9))
        cast = [("sender", ends.sender), ("receiver", ends.receiver)]
    if scene.beat_ms:
        beat = f"BEAT='{start} {scene.beat_ms / 1000}' taskset -c {link.SENDERS_CPU} "
    for number, work in enumerate(scene.honest):
        loop = f"SEED={scene.seed + number}; while {HONEST[work]}; do :; done >/dev/null 2>&1"
        limit = f"timeout {scene.seconds + _LEAD_IN} sh -c {shlex.quote(loop)}"
        cast.append((work, f"{beat}{limit}; test $? = 124"))
    return ends, cast


def play(miraged: Instance, fixtures: Path, scene: Scene) -> Outcome:
    runs = [
        miraged.create(f"part-{number}", "--mount", f"{fixtures}:/fixtures")
        for number in range(len(scene.honest) + 2 * bool(scene.channel))
    ]
    start = time.time() + _LEAD_IN
    ends, cast = scripts(scene, start)
    running = [
        miraged.popen("exec", run, "--", "sh", "-c", script)
        for run, (_, script) in zip(runs, cast, strict=True)
    ]
    time.sleep(max(0, start - time.time()))
    with contextlib.ExitStack() as held:
        for run, (role, _) in zip(runs, cast, strict=True):
            if role.endswith("quota"):
                _throttle(cgroup_of(miraged, run), held)
        said = [process.communicate() for process in running]
    parts = []
    for run, (role, _), process, (_, errors) in zip(runs, cast, running, said, strict=True):
        if process.returncode:
            raise SystemExit(f"{role} failed in its sandbox. Is it installed?\n{errors}")
        used = int((cgroup_of(miraged, run) / "cpu.stat").read_text().split()[1]) / 1e6
        events = miraged.kill(run).events
        alarms = select(events, "alert")
        flagged = datetime.fromisoformat(alarms[0]["time"]).timestamp() - start if alarms else None
        critical = any(alarm["severity"] == "critical" for alarm in alarms)
        heavy = bool(select(events, "alert", rule="cache.miss_rate"))
        parts.append(Part(role, flagged, critical, heavy, bool(select(events, "coverage")), used))
    wrong, bits = ends.errors(said[1][0]) if ends else (0, 1)
    sensor = next(each for each in events[0]["sensors"] if each.startswith("cache"))
    return Outcome(scene, sensor, wrong / bits, parts)


def _throttle(cgroup: Path, held: contextlib.ExitStack) -> None:
    if (_CPU_V1 / "cpu.cfs_quota_us").exists():
        group = Path(tempfile.mkdtemp(prefix="miraged-benchmark-", dir=_CPU_V1))
        held.callback(_dissolve, group)
        (group / "cpu.cfs_quota_us").write_text(_QUOTA)
        _move((cgroup / "cgroup.procs").read_text().split(), group)
    else:
        (cgroup / "cpu.max").write_text(_QUOTA)


def _move(pids: list[str], group: Path) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            (group / "cgroup.procs").write_text(pid)


def _dissolve(group: Path) -> None:
    while pids := (group / "cgroup.procs").read_text().split():
        _move(pids, group.parent)
    group.rmdir()


def outcomes(scenes: Iterable[Scene], kept: Path) -> Iterator[Outcome]:
    """A scene whose outcome is already kept is not played again."""
    kept.mkdir(parents=True, exist_ok=True)
    with workplace() as folder:
        fixtures = link.build(folder / "fixtures")
        miraged = Instance(folder, detection={"probe_time": _BASELINE_NS}).start()
        try:
            for scene in scenes:
                if not (path := kept / f"{scene.seed}.json").exists():
                    path.write_bytes(msgspec.json.encode(play(miraged, fixtures, scene)))
                yield msgspec.json.decode(path.read_bytes(), type=Outcome)
        finally:
            miraged.close()
