"""The loaded programs, and each zone's entries in their maps."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from ipaddress import ip_address
from itertools import groupby, repeat
from operator import countOf

from miraged.addresses import ZONE_V4, ZONE_V6
from miraged.evidence.records import Lost, Record, Suppressed, Zone
from miraged.evidence.settings import DENIALS_A_SECOND
from miraged.kernel import layout, libbpf, programs
from miraged.kernel.hooks import CgroupHooks
from miraged.kernel.layout import KernelCounts, Rule, Tally

Sink = Callable[[Sequence[Record]], None]

# Events itemised for each zone: so many at once, then so many a second.
DENIAL_RATE = (1000, DENIALS_A_SECOND)
PROCESS_RATE = (20_000, 2000)

# Traffic that passes no gate stops this long after the supervisor last granted anything.
LEASE_NS = 5 * 10**9

_FIRST = bytes(4)  # An array's key.
_ADDRESSES = [layout.pack_address(ip_address(address)) for address in (ZONE_V4, ZONE_V6)]


class _Allowance:
    """A token bucket, kept as the number of events that may have been reported by now."""

    def __init__(self, rate: tuple[int, int]) -> None:
        self._burst, self.per_second = rate
        self._limit = float(self._burst)
        self._then = time.monotonic()
        self.read = 0

    def credit(self, window: int) -> tuple[int, int]:
        """As `struct credit`. A window of nothing stops all itemising."""
        now = time.monotonic()
        earned = self._limit + (now - self._then) * self.per_second
        self._limit, self._then = min(earned, self.read + self._burst), now
        most = int(self._limit) if window else self.read
        return min(most, self.read + window), most


class Enforced:
    """One zone as the kernel sees it. It starts with no rule, so it is denied everything."""

    def __init__(self, enforcer: "Enforcer", zone_id: int, kind: Zone, flags: int, sink: Sink):
        self.id = zone_id
        self.kind = kind
        self.sink = sink
        self.itemise = True
        self.denials = _Allowance(DENIAL_RATE)
        self.processes = _Allowance(PROCESS_RATE)
        self._enforcer = enforcer
        self._maps = enforcer.loaded.maps
        self._key = layout.ZONE_ID.pack(zone_id)
        self._flags = flags
        self._entry = b""
        self._rules: dict[bytes, bytes] = {}
        self._links: list[bytes] = []
        self.settled = KernelCounts(0, 0, Tally(), Tally(), {})
        self._maps["counts"][self._key] = self._counts = bytes(layout.COUNTS.size)
        self.grant()

    def hook(self, cgroup: int) -> None:
        self._enforcer.hooks.place(cgroup)

    def add_link(self, ifindex: int) -> None:
        self._links.append(layout.IFINDEX.pack(ifindex))
        self._maps["links"][self._links[-1]] = self._key

    def set_rules(self, rules: Iterable[Rule]) -> None:
        """Of two rules for the same traffic, the later one holds."""
        wanted = {rule.key(self.id): rule.value() for rule in rules}
        for key in self._rules.keys() - wanted.keys():
            self._maps["rules"].discard(key)
        previous, self._rules = self._rules, wanted
        for key, value in wanted.items() - previous.items():
            self._maps["rules"][key] = value

    def lease(self, wanted: bool) -> None:
        self._flags = self._flags & ~layout.LEASED | layout.LEASED * wanted
        self.grant()

    def dialer(self, protocol: int, port: int) -> tuple[int, str]:
        """The pid and command that last sent from a port of the zone's, if that is still known."""
        try:
            cookie = self._maps["sources"][layout.SOURCE.pack(self.id, protocol, port)]
            return layout.dialer(self._maps["dialers"][cookie])
        except FileNotFoundError:
            return 0, ""

    def trace(self) -> None:
        self._flags |= layout.TRACED
        self.grant()

    def grant(self) -> None:
        window = self._enforcer.window if self.itemise else 0
        credit = *self.denials.credit(window), *self.processes.credit(window)
        lease = time.monotonic_ns() + LEASE_NS if self._flags & layout.LEASED else 0
        entry = layout.ZONE.pack(*_ADDRESSES, *credit, self._flags, lease)
        if entry != self._entry:
            self._maps["zones"][self._key] = self._entry = entry

    def deliver(self, events: list[bytes]) -> None:
        """They have left the ring, so the zone may send more while these are recorded."""
        others = countOf(map(layout.EVENT_REASON, events), 0)
        self.processes.read += others
        self.denials.read += len(events) - others
        self.grant()
        self.sink(list(map(layout.decode, events, repeat(self.kind))))

    def settle(self) -> None:
        """Records what the kernel counted and did not itemise since the last call."""
        if (counts := self._maps["counts"][self._key]) != self._counts:
            before, self.settled, self._counts = self.settled, KernelCounts.unpack(counts), counts
            self._tell(before, self.settled)
        self.grant()

    def _tell(self, before: KernelCounts, now: KernelCounts) -> None:
        records: list[Record] = []
        if count := now.denials.suppressed - before.denials.suppressed:
            records.append(Suppressed(zone=self.kind, layer="kernel", count=count))
        if count := now.denials.lost - before.denials.lost:
            records.append(Lost(zone=self.kind, count=count))
        if count := now.processes.unreported - before.processes.unreported:
            records.append(Suppressed(zone=self.kind, layer="process", count=count))
        if records:
            self.sink(records)

    def release(self) -> None:
        """Delivers the zone's last events; `settled` then holds its final counts."""
        for link in self._links:
            self._maps["links"].discard(link)
        self._enforcer.drain()
        self.settle()
        self.set_rules([])
        self._maps["zones"].discard(self._key)
        self._maps["counts"].discard(self._key)
        del self._enforcer.zones[self.id]


class Enforcer:
    def __init__(self, loaded: programs.Loaded) -> None:
        self.loaded = loaded
        self.zones: dict[int, Enforced] = {}
        self.window = 0
        self.hooks = CgroupHooks(programs.by_attach_type(loaded, programs.CGROUP_HOOKS))
        self.ring_fd = loaded.maps["ring"].fd
        self._taken: list[bytes] = []
        self._ring = libbpf.Ring(self.ring_fd, self._taken.append)
        self._unread: dict[bytes, list[bytes]] = {}  # By zone. A sink that fails costs no other.
        self._room = loaded.maps["ring"].capacity // layout.LARGEST_EVENT
        self._spare = b""
        self.drain()
        offsets = libbpf.kernel_offsets(layout.OFFSET_FIELDS)
        self.sees_commands = offsets is not None
        if offsets:
            loaded.maps["offsets"][_FIRST] = layout.OFFSETS.pack(*offsets)
        self._tracepoints = [
            libbpf.trace(loaded.programs[name], point)
            for name, point in programs.TRACEPOINTS.items()
        ]

    def add(self, zone_id: int, kind: Zone, flags: int, sink: Sink) -> Enforced:
        # Every zone's window, of both kinds, must fit in half of the ring together.
        shares = 4 << len(self.zones).bit_length()
        window = max(1, self._room // shares)
        if window != self.window:
            self.window = window
            for zone in self.zones.values():
                zone.grant()
            self.drain()  # What was sent under the wider windows would take the new zone's room.
        self.zones[zone_id] = Enforced(self, zone_id, kind, flags, sink)
        return self.zones[zone_id]

    def drain(self) -> bool:
        """Whether any of the events was a denial."""
        spare = self.loaded.maps["spare_taken"][_FIRST]
        self._ring.drain()
        self._grant_spare(spare)
        for key, events in groupby(self._taken, layout.EVENT_ZONE):
            self._unread.setdefault(key, []).extend(events)
        denied = any(map(layout.EVENT_REASON, self._taken))
        self._taken.clear()
        while self._unread:
            key, unread = self._unread.popitem()
            if zone := self.zones.get(layout.ZONE_ID.unpack(key)[0]):
                zone.deliver(unread)
        return denied

    def _grant_spare(self, taken: bytes) -> None:
        """`taken` was counted before the ring was last emptied."""
        if taken != self._spare:
            self._spare, credit = taken, layout.COUNT.unpack(taken)[0] + self._room // 2
            self.loaded.maps["spare_credit"][_FIRST] = layout.COUNT.pack(credit)

    def close(self) -> None:
        self._ring.close()
        for link in self._tracepoints:
            os.close(link)
        self.loaded.close()
