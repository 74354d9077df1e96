"""The filters around a container's own network."""

import contextlib
import os
import socket

from miraged.containers import interfaces
from miraged.containers.interfaces import LOOPBACK, Veth
from miraged.containers.kit import Kit
from miraged.kernel import layout, programs, tc
from miraged.kernel.libbpf import Map
from miraged.kernel.tc import EGRESS, INGRESS, Filters, on_tcx
from miraged.zones import network

_VETH_FILTERS = {INGRESS: programs.SENT_FILTER, EGRESS: programs.RECEIVE_FILTER}


class Fence:
    """`qdiscs` lists the interfaces that had no qdisc for a filter until miraged gave them one."""

    def __init__(self, kit: Kit, zone: int, netns: int, qdiscs: list[int]) -> None:
        self._kit = kit
        self._zone = zone
        self._netns = netns
        self._qdiscs = qdiscs
        self._touched: set[int] = set()
        self._covered: list[int] = []
        with network.inside(netns):
            self._inner_filters = Filters()

    def inherit_callers(self, map_id: int) -> None:
        """Connections that came in under an earlier daemon go on."""
        with contextlib.suppress(FileNotFoundError):
            old, new = Map.by_id(map_id), self._kit.maps["callers"]
            for key in old if old.key_size == new.key_size else ():
                if key.startswith(layout.ZONE_ID.pack(self._zone)):
                    new[key] = b"\1"
            os.close(old.fd)

    def close_loopback(self) -> None:
        with network.inside(self._netns):
            self._place(LOOPBACK, {INGRESS: programs.LOOPBACK_FILTER})

    def cover(self, veths: list[Veth]) -> None:
        for peer, mac in veths:
            self._touched.add(peer)
            entry = layout.OWN_LINK.pack(self._zone, mac)
            self._kit.maps["own_links"][layout.IFINDEX.pack(peer)] = entry
            if peer not in self._covered:
                self._place(peer, _VETH_FILTERS)
        self._covered = [veth.peer for veth in veths]

    def missing(self) -> list[str]:
        ids, missing = self._kit.ids, []
        if not self._inner_filters.is_first(LOOPBACK, INGRESS, ids[programs.LOOPBACK_FILTER]):
            missing.append("tc filter on the container's loopback")
        for peer in self._covered:
            with contextlib.suppress(OSError):
                if on_tcx(peer):
                    missing.append(f"a tcx program runs first on {socket.if_indextoname(peer)}")
            for parent, program in _VETH_FILTERS.items():
                if not self._kit.host_filters.is_first(peer, parent, ids[program]):
                    with contextlib.suppress(OSError):  # The engine has removed the link.
                        missing.append(f"tc filter {program} on {socket.if_indextoname(peer)}")
        return missing

    def restore(self) -> None:
        self.close_loopback()
        with contextlib.closing(Filters()) as filters:
            for peer in self._covered:
                for parent, program in _VETH_FILTERS.items():
                    if not filters.is_first(peer, parent, self._kit.ids[program]):
                        tc.remove(peer, parent)  # It may be there, behind.
                        self._place(peer, {parent: program})

    def remove(self) -> None:
        for peer in self._touched:
            interfaces.remove_filters(peer, qdisc=peer in self._qdiscs)
            self._kit.maps["own_links"].discard(layout.IFINDEX.pack(peer))
        with network.inside(self._netns):
            interfaces.remove_filters(LOOPBACK, qdisc=LOOPBACK in self._qdiscs)
        self._inner_filters.close()

    def _place(self, ifindex: int, filters: dict[int, str]) -> None:
        with interfaces.filtering():
            if tc.add_qdisc(ifindex):
                self._qdiscs.append(ifindex)
            for parent, program in filters.items():
                tc.place(ifindex, parent, self._kit.programs[program])
