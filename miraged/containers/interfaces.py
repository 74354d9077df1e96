"""A container's own network: its links and addresses, and the filters on the host's side of it."""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator
from ipaddress import (
    IPv4Address,
    IPv4Interface,
    IPv6Address,
    IPv6Interface,
    ip_address,
    ip_interface,
)
from typing import Any, NamedTuple

from miraged.containers.gateway import LINK
from miraged.errors import MiragedError
from miraged.kernel import tc
from miraged.zones import network

LOOPBACK = 1

_IFF_UP = 1
_CLSACT = 0xFFFFFFF1
_CHANGES = 0x1 | 0x10 | 0x40 | 0x100 | 0x400  # Links, and each family's addresses and routes.


class Veth(NamedTuple):
    peer: int  # The index of the host's end.
    mac: bytes


class Network(NamedTuple):
    veths: list[Veth]
    addresses: list[IPv4Interface | IPv6Interface]
    routers: list[IPv4Address | IPv6Address]
    faults: list[str]  # Why each other link cannot be filtered.


@contextlib.contextmanager
def _netlink() -> Iterator[Any]:
    from pyroute2 import IPRoute, NetlinkError  # Slow, and only containers need it.

    try:
        with IPRoute(groups=0) as ip:
            yield ip
    except NetlinkError as error:
        raise MiragedError(
            f"cannot read the container's links: {os.strerror(error.code)}"
        ) from None


def read(netns: int) -> Network:
    found = Network([], [], [], [])
    with network.inside(netns), _netlink() as inner:
        links = {link["index"]: link for link in inner.get_links() if link.get("ifname") != LINK}
        for address in inner.get_addr():
            if address["index"] in links:
                own = address.get("IFA_LOCAL") or address.get("IFA_ADDRESS")
                found.addresses.append(ip_interface((own, address["prefixlen"])))
        routers = {route.get("RTA_GATEWAY") for route in inner.route("dump")} - {None}
        found.routers.extend(map(ip_address, routers))
    del links[LOOPBACK]
    with _netlink() as host:
        for index, link in links.items():
            kind = link.get(("linkinfo", "kind")) or "device"
            if kind != "veth":
                fault = f"is a {kind}, not a veth"
            elif not (fault := _peer_fault(host, netns, index, link.get("IFLA_LINK"))):
                mac = bytes.fromhex(link.get("address").replace(":", ""))
                found.veths.append(Veth(link.get("IFLA_LINK"), mac))
            # Tunnel drivers put an idle device in every namespace, which it cannot bring up.
            if fault and link["flags"] & _IFF_UP:
                found.faults.append(f"the link {link.get('ifname')} {fault}")
    return found


def _peer_fault(host: Any, netns: int, index: int, peer: int) -> str:
    from pyroute2 import NetlinkError

    try:
        [link] = host.get_links(peer)
    except NetlinkError:
        link = {}
    nsid = host.get_netnsid(fd=netns)["nsid"]
    if (link.get("IFLA_LINK"), link.get("IFLA_LINK_NETNSID")) != (index, nsid):
        return "is a veth whose other end is not in the daemon's network namespace"
    if link.get(("IFLA_XDP", "IFLA_XDP_PROG_ID")) or tc.on_tcx(peer):
        return "has an XDP or tcx program at its other end, which would run before any filter"
    if _qdisc(host, peer) == "ingress":
        return "has an ingress qdisc at its other end, where a clsact qdisc must go"
    return ""


def _qdisc(ip: Any, ifindex: int) -> str:
    kinds = (q.get("TCA_KIND") for q in ip.get_qdiscs(ifindex) if q["parent"] == _CLSACT)
    return next(kinds, "")


@contextlib.contextmanager
def filtering() -> Iterator[None]:
    """An interface that has just gone needs no filter."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise MiragedError(
                f"cannot put a filter first on the container's link: {error.strerror}. "
                f"Move any other kind of tc filter there to a priority above {tc.PRIORITY}"
            ) from None


def remove_filters(ifindex: int, *, qdisc: bool) -> None:
    parents = tc.INGRESS, tc.EGRESS
    for parent in parents:
        tc.remove(ifindex, parent)
    with contextlib.closing(tc.Filters()) as filters:
        if qdisc and not any(filters.count(ifindex, parent) for parent in parents):
            tc.remove_qdisc(ifindex)


def changes(netns: int) -> socket.socket:
    """Readable when the engine gives the container another link, address or route."""
    with network.inside(netns):
        listener = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
    listener.bind((0, _CHANGES))
    return listener
