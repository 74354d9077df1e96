"""The figures that Prometheus scrapes. No label holds a name or anything an agent chose."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from miraged import __version__
from miraged.daemon.alerting import Alerting
from miraged.daemon.herald_messages import Family
from miraged.daemon.rounds import Rounds
from miraged.daemon.supervisor import Supervisor
from miraged.evidence.records import SEVERITIES

MAX_SERIES = 500  # For each metric. Rules and reasons are far fewer, unless the gate misreports.


def _family(name: str, what: str, labels: str, values: Mapping[Any, float]) -> Family:
    return Family(f"miraged_{name}", what, labels.split(), list(values.items())[:MAX_SERIES])


def _single(name: str, what: str, value: float) -> Family:
    return _family(name, what, "", {(): float(value)})


def collect(supervisor: Supervisor, alerting: Alerting, rounds: Rounds) -> list[Family]:
    """A name that ends in _total is a counter, and any other a gauge."""
    host, totals = supervisor.host, supervisor.totals
    states = Counter({("running",): 0, ("frozen",): 0})
    states.update(("frozen" if box.frozen_by else "running",) for box in supervisor.running)
    severities = Counter({(severity,): 0 for severity in SEVERITIES})
    severities.update((entry.severity,) for entry in alerting.open())
    return [
        _family("build_info", "The daemon's version.", "version", {(__version__,): 1}),
        _family("sandboxes", "Sandboxes, by state.", "state", states),
        _family(
            "decisions_total",
            "Decisions on record.",
            "type zone verdict reason",
            totals.decisions,
        ),
        _family(
            "suppressed_total",
            "Events that were counted exactly and not itemised.",
            "layer",
            {(layer,): totals.suppressed[layer] for layer in ("kernel", "gate", "process")},
        ),
        _single("lost_total", "Kernel events that could not be recorded.", totals.lost),
        _family("alerts_total", "Alerts, repeats included.", "rule severity", alerting.raised),
        _family("alerts_open", "Alerts that nobody has signed off.", "severity", severities),
        _single("gate_up", "1 while the gate serves.", host.gate.up),
        _single("gate_restarts_total", "Times that the gate was lost.", host.gate.restarts),
        _single(
            "checkpoint_age_seconds",
            "Since the evidence was last brought up to date on disk.",
            time.monotonic() - rounds.signed,
        ),
        _single(
            "witness_overdue",
            "1 while runs are held for want of a quorum.",
            host.recorder.witnessing.overdue,
        ),
        _single("state_free_bytes", "Room on the state folder's disk.", host.reserve.free),
    ]
