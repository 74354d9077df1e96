"""What the socket hooks and the veth filter cost, beside nftables with conntrack.

One process sends across a veth. The kernel delivers each packet in the sender's own time, so a
rate covers both network stacks as well as the filter between them.
"""

import asyncio
import os
import socket
import struct
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from ipaddress import ip_address, ip_network
from operator import sub
from typing import NamedTuple

from benchmarks.common import row, turns, workplace
from miraged.addresses import DNS_PORT, GATE_PORT, GATE_V4, ZONE_V4
from miraged.kernel import layout, programs
from miraged.kernel.enforcer import Enforcer
from miraged.zones import network, rules
from miraged.zones.cgroup import Cgroup

ROUNDS = 9
NFTABLES = f"""
table inet filter {{
    set allowed {{
        type ipv4_addr . inet_proto . inet_service
        elements = {{ {GATE_V4} . tcp . {GATE_PORT}, {GATE_V4} . udp . {DNS_PORT} }}
    }}
    chain input {{
        type filter hook input priority 0; policy drop
        ct state established counter accept
        ip saddr {ZONE_V4} ip daddr . meta l4proto . th dport @allowed counter accept
    }}
}}
"""


def packets(link: network.Link, count: int = 100_000) -> float:
    with link.resolver() as sink, socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.connect((GATE_V4, DNS_PORT))
        data, began = bytes(64), time.perf_counter()
        for _ in range(count):
            sock.send(data)
        rate = count / (time.perf_counter() - began)
        assert sink.recv(99, socket.MSG_DONTWAIT) == data
        return rate


def connections(link: network.Link, count: int = 5_000) -> float:
    with link.listener() as listener:
        began = time.perf_counter()
        for _ in range(count):
            with socket.socket() as sock:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                sock.connect((GATE_V4, GATE_PORT))
                accepted = listener.accept()[0]
            accepted.close()
        return count / (time.perf_counter() - began)


class Place(NamedTuple):
    zone: int
    link: network.Link
    cgroup: Cgroup | None = None

    def rate(self, work: Callable[[network.Link], float]) -> float:
        answer, end = os.pipe()
        if not (pid := os.fork()):
            try:
                if self.cgroup:
                    self.cgroup.add(os.getpid())
                with network.inside(self.zone):
                    os.write(end, str(work(self.link)).encode())
            finally:
                os._exit(0)
        os.close(end)
        os.waitpid(pid, 0)
        with open(answer) as file:
            return float(file.read())


def unfiltered() -> Place:
    zone = network.new_namespace()
    return Place(zone, network.Link(zone, 1000, None))


def behind_nftables() -> Place:
    place = unfiltered()
    with network.inside(place.link.gateway):
        subprocess.run(["nft", "-f", "-"], input=NFTABLES.encode(), check=True)
    return place


def behind_miraged(stack: ExitStack, enforcer: Enforcer, ranges: int) -> Place:
    """The ranges are next to the address in use and on its port: the longest look-up."""
    cgroup, zone, ifindex = Cgroup.claim(), network.new_namespace(), 1000 + ranges
    stack.callback(cgroup.remove)
    stack.callback(lambda: asyncio.run(cgroup.kill()))
    enforced = enforcer.add(cgroup.id, "workload", layout.OWN_LOOPBACK, print)
    enforced.hook(cgroup.fd)
    enforced.add_link(ifindex)
    nearby = (ip_network(ip_address(GATE_V4) + n) for n in range(ranges))
    more = [layout.Rule(each, socket.IPPROTO_UDP, DNS_PORT) for each in nearby]
    enforced.set_rules([*more, *rules.for_workload([(ip_network(GATE_V4), GATE_PORT)])])
    program = enforcer.loaded.programs[programs.VETH_FILTER]
    return Place(zone, network.Link(zone, ifindex, program), cgroup)


def nanoseconds(rates: list[float]) -> list[float]:
    return [1e9 / rate for rate in rates]


def main() -> None:
    with workplace(), ExitStack() as stack:
        enforcer, peer = Enforcer(programs.load()), "nftables with conntrack"
        places = [behind_miraged(stack, enforcer, 10), behind_nftables(), unfiltered()]
        crowded = behind_miraged(stack, enforcer, 10_000)
        ways = (partial(place.rate, packets) for place in (*places, crowded))
        ours, theirs, bare, many = turns(ROUNDS, *ways)
        row("64 B datagrams through the filter", "a second", ours, peer, theirs, at_least=1.3)
        row("The same with no filter at all", "a second", bare, peer, theirs)
        added = (list(map(sub, nanoseconds(each), nanoseconds(bare))) for each in (ours, theirs))
        row("What the filter adds to a datagram", "ns", next(added), peer, next(added))
        work = "A datagram under 10,000 `cidr` rules"
        row(work, "ns", nanoseconds(many), "10", nanoseconds(ours), at_most=1.1)
        ours, theirs = turns(ROUNDS, *(partial(place.rate, connections) for place in places[:2]))
        row("TCP connections through the hooks and filter", "a second", ours, peer, theirs)


if __name__ == "__main__":
    main()
