"""What a zone's denials say, beyond each being a record."""

from collections.abc import Callable, Hashable, Iterator
from operator import attrgetter
from typing import Any

from miraged.evidence import records as r

PROBING_DESTINATIONS = 40
PROBING_SECONDS = 10

# Ordinary sockets make the others: a large datagram, a joined group, the kernel's own ICMP errors.
_NEVER_FROM_A_SOCKET = {"no_rule", "forged_source", "not_ip", "vlan", "malformed", "protocol"}


def bypassed_sockets(record: r.Packet, *, rules_removed: bool) -> bool:
    """Is this a frame that the socket hooks should have stopped?"""
    if record.reason not in _NEVER_FROM_A_SOCKET:
        return False
    if record.reason == "no_rule":
        return not rules_removed  # Sockets that were connected under the old rules still send.
    return not record.protocol.startswith("icmp") or record.reason != "protocol"


def _host(record: r.Http) -> str:
    return record.url.partition("://")[2].partition("/")[0] or record.url


_DESTINATION: dict[type[r.Decision], Callable[[Any], Hashable]] = {
    r.Http: _host,
    r.Dns: attrgetter("name"),
    r.Tunnel: lambda record: f"{record.host}:{record.port}",
    r.Socket: attrgetter("address", "port"),
    r.Packet: attrgetter("address", "port"),
}


class Probing:
    """Counts destinations, not requests: an honest client asks one denied host for many things."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, float] = {}

    def hear(self, denied: list[r.Decision], now: float) -> Iterator[r.Decision]:
        """Yields each of the workload's denials that makes the count up."""
        recent = ((key, when) for key, when in self._seen.items() if now - when <= PROBING_SECONDS)
        seen = self._seen = dict(recent)
        for record in denied:
            if record.zone == "workload":
                seen[_DESTINATION[type(record)](record)] = now
                if len(seen) == PROBING_DESTINATIONS:
                    seen.clear()
                    yield record
