"""The container's end of its link to the gateway, which carries only what is meant for the gate."""

import contextlib
import json
import socket
from collections.abc import Iterable
from ipaddress import ip_address
from typing import Any

from miraged.addresses import VIRTUAL_V4, ZONE_V4, ZONE_V6
from miraged.errors import MiragedError
from miraged.zones import network

LINK = "miraged0"

_TABLE = 0x6D69
_PRIORITY = 100
# Whatever the container's defaults are, its kernel must send nothing unasked on this link.
_QUIET = {"accept_ra": 0, "addr_gen_mode": 1, "disable_ipv6": 0, "forwarding": 0}


def connect(netns: int, ifindex: int, program: int) -> network.Link:
    network.unlink(netns, LINK)
    return network.Link(netns, ifindex, program, LINK, _bring_up)


def _bring_up() -> None:
    network.configure({f"ipv6/conf/{LINK}/{name}": value for name, value in _QUIET.items()})
    commands = network.bring_up(LINK, ZONE_V4, ZONE_V6, f"{{}} dev {LINK} table {_TABLE}")
    network.ip(*commands, f"route add {VIRTUAL_V4} dev {LINK}")


def divert(netns: int, dialled: Iterable[tuple[str, int]]) -> None:
    """Routes these, and no others, to the gate. By port, as a `cidr` rule may share an address."""
    wanted = {(ip_address(address), port) for address, port in dialled}
    with network.inside(netns):
        for version in (4, 6)[: 1 + network.has_ipv6()]:
            ours = {(address, port) for address, port in wanted if address.version == version}
            present = {(ip_address(rule["dst"]), rule["dport"]) for rule in _rules(version)}
            commands = [
                f"rule {verb} to {address} ipproto {socket.IPPROTO_TCP} dport {port} "
                f"table {_TABLE} priority {_PRIORITY}"
                for verb, changed in (("add", ours - present), ("del", present - ours))
                for address, port in changed
            ]
            if commands:
                network.ip(*commands, version=version)


def _rules(version: int) -> list[Any]:
    with contextlib.suppress(MiragedError):  # The kernel may have no rules for this family.
        return list(json.loads(network.ip(f"rule show table {_TABLE}", version=version)))
    return []


def disconnect(netns: int) -> None:
    divert(netns, [])
    network.unlink(netns, LINK)
