"""Draws the series behind an alert."""

from miraged.evidence.records import Alert

WIDTH, HEIGHT = 870, 70

_SYMBOLS = 60  # More would run together.
_MOST_POINTS = 6000


def stretch(alert: Alert) -> list[int | None]:
    assert alert.series
    symbol_ms = alert.figures.get("symbol_ms", 0)
    steps = float(symbol_ms) * _SYMBOLS / max(alert.series.step_ms, 1e-3)
    values = alert.series.values
    # Ticks come in spells, and the last one may have ended before the alert.
    end = max((index + 1 for index, value in enumerate(values) if value is not None), default=0)
    return values[:end][-max(_SYMBOLS, int(min(steps, _MOST_POINTS))) :]


def ceiling(values: list[int | None]) -> int:
    """The top of the plot. A few outliers would flatten the rest, so they are cut off."""
    known = sorted(value for value in values if value is not None)
    return max(1, known[len(known) * 98 // 100]) if known else 1


def path(values: list[int | None]) -> str:
    """An SVG path with a bar for each sample, and none where there was no sample."""
    top, width = ceiling(values), WIDTH / max(1, len(values))
    heights = (
        (index, 2 + (HEIGHT - 2) * min(1, max(0, value / top)))
        for index, value in enumerate(values)
        if value is not None
    )
    return "".join(f"M{i * width:.2f} 0v-{h:.0f}h{width:.2f}V0z" for i, h in heights)
