"""Reads a trace as people and spreadsheets save it, and judges it window by window."""

import csv
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from miraged.detect.channels import WINDOW_MS, Carrier, Judge, Subject
from miraged.detect.clock import Levels
from miraged.detect.findings import Alerts, Finding
from miraged.detect.settings import DetectionSettings
from miraged.errors import MiragedError

FEWEST_ROWS = 64

_TIME = re.compile(r"time[_ ]ms", re.IGNORECASE)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|\Z)")
_DIGIT = re.compile(r"\d")
_SHORTEST_STEP_MS = 1e-6
_UNEVEN = 0.1  # Of a step.
_WRAPPED = 2.0**63


@dataclass
class Trace:
    start_ms: float
    step_ms: float
    columns: dict[str, Levels]


def parse(text: str) -> Trace:
    """Keeps no row as text, which would take forty times the file's size."""
    lines = (match[0] for match in _LINE.finditer(text))
    try:
        first, separator, header = _find_header(lines)
        # A spreadsheet's spare columns, and a data frame's index, have no name.
        named = {name: at for at, name in enumerate(header) if name}
        if len(named) < max(2, len(header) - header.count("")):
            raise MiragedError("each series needs a name of its own in the header")
        places, cells, width = array("q"), array("d"), max(named.values()) + 1
        for line, row in enumerate(_cells(lines, separator), first + 1):
            if not any(row) or row[0].startswith("# "):
                continue
            if len(row) < width or any(row[width:]):
                raise MiragedError(f"line {line} has {len(row)} fields, and the header has {width}")
            places.append(line)
            cells.extend([_number(line, row[at], separator) for at in named.values()])
    except csv.Error as error:
        raise MiragedError(f"it is not CSV: {error}") from None
    if len(places) < FEWEST_ROWS:
        raise MiragedError(f"too few rows: it has {len(places)}, and a clock takes {FEWEST_ROWS}")
    columns = dict(zip(named, np.frombuffer(cells).reshape(-1, len(named)).T, strict=True))
    times = columns.pop(next(filter(_TIME.fullmatch, columns)))
    step = _step(times, places)
    return Trace(times[0], step, {name: _counts(column) for name, column in columns.items()})


def _cells(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
        yield [cell.strip() for cell in row]


def _find_header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """Its line, separator and names. A title may have the word, so with spaces it must lead."""
    for number, line in enumerate(lines, 1):
        for separator in ",;\t| " if _TIME.search(line) and not line.count('"') % 2 else "":
            cells = next(_cells([line], separator))
            if cells[1:] and any(map(_TIME.fullmatch, cells[:1] if separator == " " else cells)):
                return number, separator, cells
    raise MiragedError("it has no header that names time_ms and a series")


def _number(line: int, cell: str, separator: str) -> float:
    if not _DIGIT.search(cell):  # Such as n/a, <not counted> or a remark.
        return np.nan
    # 1,234 may be a thousand or a decimal, but 1,5 can only be a decimal.
    decimal = separator != "," and not re.search(r",\d{3}$", cell)
    try:
        number = float(cell.replace(",", ".") if decimal else cell)
    except ValueError:
        problem = f"{cell[:40]!r} is not a plain number, like 1234 or 1234.5"
        raise MiragedError(f"line {line}: {problem}") from None
    return number if abs(number) <= 2 * _WRAPPED else np.nan


def _step(times: Levels, lines: Sequence[int]) -> float:
    if not (timed := np.isfinite(times)).all():
        raise MiragedError(f"line {lines[int(np.argmin(timed))]} has no time")
    steps = np.diff(times)
    usual = float(np.median(steps))
    for at in np.flatnonzero((steps <= 0) | (np.abs(steps - usual) > usual * _UNEVEN))[:1].tolist():
        if steps[at] <= 0:
            raise MiragedError(f"line {lines[at + 1]}: the time does not rise")
        kind = "a gap" if steps[at] > 1.9 * usual else "an uneven step"
        problem = f"{kind} of {steps[at]:g} ms, where rows are {usual:g} ms apart"
        raise MiragedError(f"line {lines[at + 1]}: {problem}")
    if usual < _SHORTEST_STEP_MS:
        raise MiragedError(f"its rows are {usual:g} ms apart, which is under a nanosecond")
    return float(steps.mean())


def _counts(column: Levels) -> Levels:
    """A counter that wraps leaves a negative difference, or a vast one if it is unsigned."""
    steps = np.diff(column, prepend=np.nan)
    if np.mean(steps < 0) < 0.05 and np.mean(steps > 0) > 0.5:  # A running total.
        column = steps
    return np.where((column >= 0) & (column < _WRAPPED), column, np.nan)


def replay(
    trace: Trace, limits: DetectionSettings, tick_ms: float = 0
) -> Iterator[tuple[float, Finding]]:
    """Each finding that the daemon would raise, with its time. All columns share one cache."""
    judge, alerts, step = Judge(limits, trace.step_ms, tick_ms, "trace"), Alerts(), trace.step_ms
    rows = len(next(iter(trace.columns.values())))
    hop, window = (max(FEWEST_ROWS, round(ms / step)) for ms in (1000, WINDOW_MS))
    for end in [*range(hop, rows, hop), rows]:
        parts = {name: column[max(0, end - window) : end] for name, column in trace.columns.items()}
        subjects = [
            Subject(name, [Carrier("cache", "count", part)], [part], part * 1000 / step)
            for name, part in parts.items()
        ]
        for finding in judge.findings(subjects):
            if alerts.is_news(finding, end * step):
                yield trace.start_ms + end * step, finding
