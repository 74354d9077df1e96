"""What the detectors report. It needs no numpy."""

import math

import msgspec

from miraged.evidence.records import Series, Severity

_REPEAT_MS = 300_000


class Finding(msgspec.Struct, omit_defaults=True):
    rule: str
    severity: Severity
    culprit: str
    peers: list[str]
    figures: dict[str, str | int | float]
    series: Series | None = None


class Verdicts(msgspec.Struct):
    """Cgroups go by their ids, in decimal."""

    findings: list[Finding]
    thin: dict[str, str]  # For each busy cgroup, why it is under-sampled; empty if it is not.
    resting: list[str]  # Those that need no ticks until the next look.


class Alerts:
    """Lets a notice through once, and a sender's finding every five minutes or as it worsens."""

    def __init__(self) -> None:
        self._told: dict[str, dict[str, float]] = {}

    def is_news(self, finding: Finding, now_ms: float) -> bool:
        told = self._told.setdefault(finding.culprit, {})
        if now_ms < told.get(finding.severity, now_ms):
            return False
        told[finding.severity] = math.inf if finding.severity == "notice" else now_ms + _REPEAT_MS
        if finding.severity == "critical":
            told["warning"] = told["critical"]
        return True

    def forget(self, name: str) -> None:
        self._told.pop(name, None)
