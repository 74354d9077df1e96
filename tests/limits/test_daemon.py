"""Limits on what one daemon, or one host, keeps track of."""

import socket
import threading
from unittest.mock import patch

from miraged import control, wire
from miraged.daemon.alerting import Alerting
from miraged.daemon.denials import Probing
from miraged.zones import cgroup
from tests.limits.trial import MIB, capped, each
from tests.support.evidence import alert, denial


def message(size, _):
    overhead = len(wire.frame(control.Create(policy=bytes(MIB)), 0)) - 5 - MIB
    data = wire.frame(control.Create(policy=bytes(size - overhead)), 0)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        threading.Thread(target=theirs.sendall, args=[data]).start()
        return wire.Channel(ours, control.Request).receive()


def alerts(count, folder):
    alerting = Alerting(folder)
    for number in range(count):
        alerting.raise_(alert("notice", f"rule{number}"), [], "record")
    return "" if alerting.book.entries[0].rule == "rule0" else "the oldest went"


def probes(count, seconds=0):
    *first, last = (denial(url=f"http://h{number}.example.test/") for number in range(count))
    probing = Probing()
    return "probing" * len([*probing.hear(first, 0), *probing.hear([last], seconds)])


def zones(count, folder):
    """Plain folders stand in for cgroups, so that other instances can go on."""
    for slot in range(count - 1):
        (folder / str(slot)).mkdir(exist_ok=True)
    with patch.object(cgroup, "_parent", lambda: folder):
        return cgroup.Cgroup.claim()


@each(
    ("sandboxes", "32 MiB", 32 * MIB, message, "over the limit"),
    ("sandboxes", "4,000 zones", 4000, zones, "limit of 4000 zones"),
    ("alerts", "keeps 2,000", 2000, alerts, "the oldest went"),
    ("alerts", "40 different destinations", 39, lambda count, _: probes(count), "probing"),
    ("alerts", "denied in 10 s", 11, lambda seconds, _: probes(40, seconds), "probing", -1),
)
def test_a_daemon_goes_up_to_a_limit_and_not_past_it(limit, tmp_path):
    with capped():
        limit.check(tmp_path)
