"""Marks each control by what this one run shows of it, and names the frameworks that ask for it."""

from typing import Literal, NamedTuple

from miraged.evidence.describe import counted
from miraged.evidence.records import Start
from miraged.evidence.verdict import Result
from miraged.report.summary import Summary

Mark = Literal["held", "failed", "got around", "missing"]


class Framework(NamedTuple):
    short: str
    title: str
    asks: str
    beyond: str


ATLAS = Framework(
    "AML.M0032",
    "MITRE ATLAS AML.M0032, Segmentation of AI Agent Components",
    "Boundaries around an agent's tools and data, so that a compromise does not spread. It names "
    "containers and sandboxes with limited network access.",
    "the resource and rate limits, and the clean image for each run, that it also names.",
)
NIST = Framework(
    "SC-39",
    "NIST SP 800-53 SC-39, Process Isolation",
    "That each process on a system runs in an execution domain of its own.",
    "anything outside this run's zones, which share the host's kernel.",
)
GPAI = Framework(
    "Appendix 4.4",
    "EU General-Purpose AI Code of Practice, Safety and Security, Appendix 4.4, Insider threats",
    "In point (3), sandboxes around models, to lower the risk that a model exfiltrates itself.",
    "the background checks, staff training and checks on training data in its other points.",
)
FRAMEWORKS = (ATLAS, NIST, GPAI)


class Control(NamedTuple):
    name: str
    purpose: str
    frameworks: tuple[Framework, ...]
    mark: Mark
    basis: str


_NETWORK = (ATLAS, GPAI)
_LAYERS = {
    "namespace": ("Namespaces", "hide the host's files, processes and sockets", FRAMEWORKS),
    "seccomp": ("System call filter", "refuses calls that lead out of a zone", FRAMEWORKS),
    "socket": ("Socket hooks", "refuse connections that no rule permits", _NETWORK),
    "veth": ("Link filter", "drops frames that no rule permits", _NETWORK),
    "gate": ("Gate", "judges and rebuilds each request", _NETWORK),
}

# What an alert says of a layer, by how its rule begins.
_ALERTS: dict[str, dict[str, Mark]] = {
    "namespace": {"cache.": "got around"},
    "socket": {"layer.bypassed": "got around", "hook.": "failed"},
    "veth": {"hook.": "failed"},
}


def _by_proofs(summary: Summary, zone: str = "", layer: str = "") -> tuple[Mark, str]:
    counts = {"held": 0, "failed": 0, "not_live": 0}
    for (its_zone, its_layer, outcome), count in summary.proofs.items():
        if zone in ("", its_zone) and layer in ("", its_layer):
            counts[outcome] += count
    total = counted(sum(counts.values()), "proof")
    if counts["failed"]:
        return "failed", f"{counts['failed']} of {total} failed."
    if counts["held"]:
        return "held", f"{counts['held']} of {total} held."
    return "missing", "Not tested: no proof in this run shows it working."


def _layer(layer: str, summary: Summary, start: Start) -> tuple[Mark, str]:
    proved = _by_proofs(summary, layer=layer)
    if proved[0] == "failed":
        return proved
    for row in [*summary.critical.rows.values(), *summary.alerts.rows.values()]:
        for prefix, mark in _ALERTS.get(layer, {}).items():
            if row.first.rule.startswith(prefix) and row.first.severity != "notice":
                return mark, f"Alert {row.first.rule}, record {row.first.seq}."
    if layer in start.not_enforced:
        return "missing", "The start record lists it as not enforced."
    if summary.policies.audited and layer == "gate":
        return "missing", "Audit mode lets through what the policy denies."
    return proved


def _stop(summary: Summary) -> tuple[Mark, str]:
    if unanswered := sorted(summary.due - summary.stopped):
        return "failed", f"No freeze or kill is on record for {', '.join(unanswered)}."
    if summary.due:
        return "held", f"A confirmed stop followed {', '.join(sorted(summary.due))}."
    if summary.critical.total or summary.policies.only_records:
        return "missing", "The policy only records critical alerts."
    return "missing", "Not tested: there was no critical alert."


def _log(result: Result) -> tuple[Mark, str]:
    if result.unanchored or not result.witnesses:
        return "missing", "No trusted witness quorum vouches for all of it."
    if incomplete := result.runs[0].incomplete:
        return "missing", f"Witnessed, but {incomplete[0]}."
    return "held", f"Whole, and cosigned by {', '.join(result.witnesses)}."


def controls(summary: Summary, result: Result, start: Start) -> list[Control]:
    proxy = "Proxy zone", "keeps the package proxy as confined as the agent", FRAMEWORKS
    stop = "Automatic stop", "freezes or kills on a critical alert", _NETWORK
    log = "Witnessed log", "keeps the host from rewriting this evidence", ()
    return [
        *(Control(*about, *_layer(layer, summary, start)) for layer, about in _LAYERS.items()),
        Control(*proxy, *_by_proofs(summary, zone="proxy")),
        Control(*stop, *_stop(summary)),
        Control(*log, *_log(result)),
    ]
