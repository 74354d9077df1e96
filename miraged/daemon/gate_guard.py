"""The kernel's rules for the gate's own sockets. They back up the gate's check of each address."""

import contextlib
import socket
from collections.abc import Iterator
from ipaddress import ip_network

from miraged.addresses import DNS_PORT
from miraged.kernel.layout import Rule
from miraged.policy import addresses, normal
from miraged.policy.addresses import Network
from miraged.zones import untrusted
from miraged.zones.network import addresses as addresses_here

_EVERYWHERE = [ip_network("::/0"), ip_network("0.0.0.0/0")]


def host_addresses() -> list[Network]:
    return list(map(ip_network, addresses_here()))


def _resolvers() -> list[Network]:
    found = []
    for words in map(bytes.split, untrusted.read("/etc/resolv.conf").split(b"\n")):
        if len(words) > 1 and words[0] == b"nameserver":
            with contextlib.suppress(ValueError):
                found.append(ip_network(words[1].partition(b"%")[0].decode()))
    return found or [ip_network("127.0.0.1")]


def shield(address: tuple[str, int] | None, own: list[Network]) -> list[Rule]:
    """No policy can open the daemon's own port, whatever it pins."""
    if not address:
        return []
    places = [ip_network(address[0]), ip_network("0.0.0.0"), ip_network("::")]
    if places[0].network_address.is_unspecified:
        places += [*own, ip_network("127.0.0.0/8")]
    return [Rule(net, socket.IPPROTO_TCP, address[1], reason="private_address") for net in places]


def rules(pins: set[Network], own: list[Network], outbound: normal.Url | None) -> Iterator[Rule]:
    refused = [
        network
        for network in (*addresses.PRIVATE, *own)
        if not any(pin.prefixlen <= network.prefixlen and pin.overlaps(network) for pin in pins)
    ]
    refused += addresses.METADATA  # A pin of that very address comes later, and holds.
    for protocol in (socket.IPPROTO_TCP, socket.IPPROTO_UDP):
        yield from (Rule(network, protocol) for network in _EVERYWHERE)
        yield from (Rule(network, protocol, reason="private_address") for network in refused)
        yield from (Rule(network, protocol, DNS_PORT) for network in _resolvers())
    yield from (Rule(network, socket.IPPROTO_TCP) for network in pins)
    if outbound:
        # The supervisor resolves no names, so a proxy known by name is known by its port alone.
        places = [ip_network(outbound.host)] if normal.is_address(outbound.host) else _EVERYWHERE
        yield from (Rule(network, socket.IPPROTO_TCP, outbound.port) for network in places)
