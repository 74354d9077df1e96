"""What the benchmarks share: a place to work, a way to take turns, and the rows of one table."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from miraged.kernel import linux
from miraged.zones import environment, network

HEADING = "Work", "miraged", "Beside", "Ratio", "Goal"
# For uncontained work: a sandbox's path and locale, which each process spends time on.
BARE = {name: environment.for_any_zone()[name] for name in ("PATH", "LANG")}

_WIDTHS = 62, 38, 54, 5, 0


@contextlib.contextmanager
def workplace() -> Iterator[Path]:
    """A folder on disk, in a network namespace that has only loopback."""
    linux.unshare(linux.CLONE_NEWNET)
    network.raise_loopback()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder)


def milliseconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def cpu_seconds(*pids: int) -> float:
    threads = (path for pid in pids for path in Path(f"/proc/{pid}/task").iterdir())
    return sum(int((path / "schedstat").read_text().split()[0]) for path in threads) / 1e9


def mebibytes(file: str, field: str) -> float:
    """A size from a file in /proc."""
    return int(Path("/proc", file).read_text().partition(f"\n{field}:")[2].split()[0]) / 1024


def turns(rounds: int, *ways: Callable[[], float]) -> list[list[float]]:
    """Each way's results. They warm up once, then alternate so that a busy moment hits all."""
    results = [[way() for way in ways] for _ in range(rounds + 1)][1:]
    return list(map(list, zip(*results, strict=True)))


def row(
    work: str,
    unit: str,
    ours: Sequence[float],
    peer: str = "",
    theirs: Sequence[float] = (),
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """The goal is for the ratio of the medians, or with no peer, for our own median."""
    figure = statistics.median(ours) / (statistics.median(theirs) if theirs else 1)
    goal = ""
    if at_least is not None:
        goal = f"≥ {at_least:,}{': **missed**' * (figure < at_least)}"
    if at_most is not None:
        goal = f"≤ {at_most:,}{': **missed**' * (figure > at_most)}"
    beside = f"{peer}, {_spread(theirs)}" if theirs else ""
    line(f"{work} ({unit})", _spread(ours), beside, f"{figure:.3g}" if theirs else "", goal)


def line(*cells: str) -> None:
    print("|", " | ".join(map(str.ljust, cells, _WIDTHS)), "|", flush=True)


def _spread(values: Sequence[float]) -> str:
    """The median, then the least and the greatest."""
    places = 0 if min(values) >= 100 else 1 if min(values) >= 1 else 2
    low, middle, high = (f"{f(values):,.{places}f}" for f in (min, statistics.median, max))
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"
