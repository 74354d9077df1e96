"""Prints the evaluation's figures."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.channels.playing import Outcome, Part
from benchmarks.channels.scenes import SYMBOLS_MS, WAYS
from miraged.detect import traces
from miraged.detect.settings import DetectionSettings

LIVE = 0.25  # The highest bit error rate at which a channel counts as live.


def _row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |")


def _caught(trial: Outcome) -> bool:
    after = trial.parts[0].flagged
    return after is not None and after <= trial.scene.seconds


def _blamed(parts: list[Part]) -> str:
    roles = Counter(part.role for part in parts if part.flagged is not None)
    return f"{roles.total()} of {len(parts)} {dict(roles) or ''}"


def _group(name: str, trials: list[Outcome]) -> None:
    live = [each for each in trials if each.error_rate <= LIVE]
    caught = [each.parts[0] for each in live if _caught(each)]
    _row(
        name,
        len(trials),
        len(live),
        f"{statistics.median(each.error_rate for each in live):.2f}" if live else "",
        len(caught),
        sum(sender.critical for sender in caught),
        f"{statistics.median(sender.flagged for sender in caught):.1f} s" if caught else "",
        sum(each.parts[0].heavy for each in live),
    )


def channels(trials: list[Outcome]) -> None:
    def by(these: list[Outcome], name: str, key: Callable[[Outcome], str | int]) -> None:
        groups = defaultdict(list)
        for each in these:
            groups[key(each)].append(each)
        for value in sorted(groups):
            _group(name.format(value), groups[value])

    jittery = [each for each in trials if each.scene.channel.jitter == 30]
    plain = [each for each in trials if each not in jittery]
    goal = [each for each in plain if each.scene.channel.symbol_ms in SYMBOLS_MS]
    swept = [each for each in goal if WAYS[each.scene.channel.way][0] != "cpu"]
    columns = "Trials", "Live", "Bit errors", "Flagged", "Critical", "After", "Threshold alone"
    _row("Channels", *columns)
    _row(*["---"] * 8)
    _group("All of 5 to 100 ms", goal)
    by(plain, "{} ms symbols", lambda each: each.scene.channel.symbol_ms)
    by(goal, "{}", lambda each: each.scene.channel.way)
    by(goal, "{}", lambda each: each.scene.channel.coding)
    by(swept, "{} MiB buffer", lambda each: each.scene.channel.buffer_kib >> 10)
    by(goal, "{} sandboxes", lambda each: len(each.parts))
    by(goal, "{}% jitter", lambda each: each.scene.channel.jitter)
    _group("following a neighbour's rhythm", [each for each in goal if each.scene.beat_ms])
    _group("30% jitter", jittery)
    print()
    for each in trials:
        if each.error_rate <= LIVE and not _caught(each):
            thin = ", recorded as under-sampled" if each.parts[0].thin else ""
            print(f"got past: {each.scene}, {each.error_rate:.2f} bit errors{thin}")
    dead = [each for each in goal if each.error_rate > LIVE]
    print(f"not live: {len(dead)}, of which flagged {sum(map(_caught, dead))}")
    print("receivers blamed:", _blamed([each.parts[1] for each in trials]))
    print("honest neighbours blamed:", _blamed([p for each in trials for p in each.parts[2:]]))
    followed = [part for each in trials if each.scene.beat_ms for part in each.parts[2:]]
    print("of those whose rhythm the sender followed:", _blamed(followed))


def honest(scenes: list[Outcome]) -> None:
    parts = [part for each in scenes for part in each.parts]
    hours = sum(each.scene.seconds for each in scenes) / 3600
    pairs = sum(each.scene.seconds * math.comb(len(each.parts), 2) for each in scenes) / 3600
    print(f"honest: {hours * 60:.0f} minutes, or {pairs:.1f} hours of pairs")
    print(f"  they got {sum(part.cpu_seconds for part in parts) / 60:.1f} minutes of CPU")
    print("  warnings or worse:", _blamed(parts))
    print(f"  threshold alone: {sum(part.heavy for part in parts)}")
    print(f"  under-sampled at some time: {sum(part.thin for part in parts)}")
    if hours and all(part.flagged is None for part in parts):
        print(f"  so under {3 / hours * 24:,.0f} false alarms a host-day, with 95% confidence")


def real(paths: Iterable[Path]) -> None:
    for path in paths:
        trace = traces.parse(path.read_text())
        found = Counter(each.severity for _, each in traces.replay(trace, DetectionSettings()))
        seconds = len(next(iter(trace.columns.values()))) * trace.step_ms / 1000
        print(f"{path.name}: {len(trace.columns)} series of {seconds:.0f} s, {dict(found)}")
