"""Holds what an agent says that it did against its run's log."""

import json
from collections import Counter

from miraged.evidence import clock
from miraged.evidence.trust import Trust
from miraged.evidence.verify import verify
from tests.support.instance import Run, select

# The gate's last records die with it, some time before the supervisor notices.
_UNNOTICED = 2


class BreachError(Exception):
    pass


def require(holds: object, breach: str) -> None:
    if not holds:
        raise BreachError(breach)


def audit(run: Run, trust: Trust, kills: list[float]) -> Counter[str]:
    """Returns how many things were sent, and how the log accounts for them."""
    did, events = json.loads(run.stdout), run.events
    gaps = select(events, "gap")
    result = verify(run.bundle, trust)
    require(result.exit_code == (3 if gaps else 0), f"{run.bundle}: {result.reasons()}")
    require(kills or not gaps, f"{run.bundle} has a gap, and nothing was killed")

    def counted(kind: str, **fields: str) -> int:
        return sum(record["count"] for record in select(events, kind, zone="workload", **fields))

    itemised = len(select(events, "socket", zone="workload"))
    itemised += len(select(events, "packet", zone="workload"))
    suppressed, lost = counted("suppressed", layer="kernel"), counted("lost")
    total = sum(events[-1]["counts"]["workload"]["denied"].values())
    require(
        did["refused"] == itemised + suppressed + lost == total,
        f"{run.bundle}: of {did['refused']} refusals, the kernel counted {total}, and the log has "
        f"{itemised} itemised, {suppressed} suppressed and {lost} lost",
    )
    require(gaps or not lost, f"{run.bundle} lost {lost} events, with no gap")

    logged = {record["url"] for record in select(events, "http", zone="workload")}
    missing = did["answered"].keys() - logged
    spans = [(clock.seconds(gap["since"]), clock.seconds(gap["time"])) for gap in gaps]
    unitemised = 0
    for url in missing:
        when, status = did["answered"][url]
        if not any(since - _UNNOTICED < when < to + _UNNOTICED for since, to in spans):
            require(status == 403, f"{run.bundle} has no record of {url}, and no gap near it")
            unitemised += 1
    by_gate = counted("suppressed", layer="gate")
    require(
        unitemised == by_gate or (gaps and unitemised < by_gate),
        f"{run.bundle} lacks {unitemised} of the gate's denials, and counts {by_gate}",
    )

    execs = sum(record["command"].startswith("true ") for record in select(events, "exec"))
    unseen = did["execs"] - execs
    require(
        not unseen or (unseen > 0 and gaps), f"{run.bundle} has {execs} of {did['execs']} execs"
    )

    return Counter(
        sent=did["refused"] + len(did["answered"]) + did["execs"],
        itemised=itemised + len(did["answered"]) - len(missing) + execs,
        suppressed=suppressed + unitemised,
        lost=lost,
        in_gaps=len(missing) - unitemised + unseen,
    )
