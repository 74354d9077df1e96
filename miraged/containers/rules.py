"""What the kernel lets a container do, at the gateway and on its own network."""

import socket
from collections.abc import Iterator
from ipaddress import ip_network
from itertools import product

from miraged.containers.interfaces import Network
from miraged.gate import routes
from miraged.kernel.layout import DIRECT, INBOUND, NEIGHBOUR, OWN, Rule
from miraged.policy.addresses import METADATA, dialled
from miraged.policy.model import Policy
from miraged.zones.rules import for_workload

_TCP, _UDP = socket.IPPROTO_TCP, socket.IPPROTO_UDP
_ALL_V4, _ALL_V6 = ip_network("0.0.0.0/0"), ip_network("::/0")


def for_container(policy: Policy, own: Network) -> Iterator[Rule]:
    yield from (Rule(ip_network(address.ip), 0, way=OWN) for address in own.addresses)
    ranges = [(ip_network(network), port) for network, port in policy.direct]
    for protocol in (_TCP, _UDP):
        # IPv4 is held inside IPv6, where a wide IPv6 range would take it in.
        for closed, port in product([_ALL_V4, *METADATA], {port for _, port in ranges}):
            yield Rule(closed, protocol, port, DIRECT, reason="no_rule")
        yield from (Rule(network, protocol, port, DIRECT) for network, port in ranges)
    yield from (Rule(_ALL_V6, _TCP, port, INBOUND) for port in policy.inbound)
    if ranges or policy.inbound:
        neighbours = [network for network, _ in ranges] + list(map(ip_network, own.routers))
        # A kernel asks for a neighbour from its link-local address, and is answered there.
        neighbours.append(ip_network("fe80::/64"))
        neighbours += (address.network for address in own.addresses if policy.inbound)
        yield Rule(_ALL_V4, 0, way=NEIGHBOUR, reason="no_rule")
        yield from (Rule(network, 0, way=NEIGHBOUR) for network in neighbours)
    if policy.mode == "enforce":
        yield from for_workload(routes.permitted(policy))
    else:
        yield from (Rule(ip_network(host), _TCP, port) for host, port in dialled(policy))
