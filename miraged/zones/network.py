"""Network namespaces, and the one link from a zone to its gateway."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from miraged.addresses import DNS_PORT, GATE_PORT, GATE_V4, GATE_V6, ZONE_V4, ZONE_V6
from miraged.errors import MiragedError
from miraged.kernel import libbpf, linux, tc
from miraged.zones import tools

_THIS_THREAD = "/proc/thread-self/ns/net"
_NEEDS = "The kernel needs veth, sch_ingress and cls_bpf"

# With no ARP, a frame is sent to the sender's own hardware address, so both ends have the same.
MAC = "02:6d:69:72:61:67"

# The zone's own kernel must send nothing unasked, since every refused frame is a record.
_QUIET = {
    "ipv6/conf/default/accept_ra": 0,
    "ipv6/conf/default/addr_gen_mode": 1,
    "ipv6/conf/default/router_solicitations": 0,
}
# A veth never congests, and the pacing of BBR, which some hosts default to, is costly.
# Most connections are to the gate's one port, so those in TIME-WAIT would use up the zone's ports.
_ZONE = {
    "ipv4/ip_unprivileged_port_start": 0,
    "ipv4/tcp_congestion_control": "reno",
    "ipv4/tcp_tw_reuse": 1,
}
# A new namespace may inherit the host's forwarding. Steering a connection to the gate works only
# on its SYN, so neither a SYN cookie nor a socket in TIME-WAIT may get in the way.
_GATEWAY = {
    "ipv4/conf/all/forwarding": 0,
    "ipv6/conf/all/forwarding": 0,
    "ipv4/tcp_syncookies": 0,
    "ipv4/tcp_max_tw_buckets": 0,
}


@contextlib.contextmanager
def inside(namespace: int | None) -> Iterator[None]:
    """Moves this thread into a network namespace, or into a new one, for a while."""
    home = os.open(_THIS_THREAD, os.O_RDONLY)
    try:
        if namespace is None:
            linux.unshare(linux.CLONE_NEWNET)
        else:
            linux.setns(namespace, linux.CLONE_NEWNET)
        yield
    finally:
        linux.setns(home, linux.CLONE_NEWNET)
        os.close(home)


def has_ipv6() -> bool:
    return os.path.exists("/proc/sys/net/ipv6")


def configure(settings: Mapping[str, object]) -> None:
    for name, value in settings.items():
        if has_ipv6() or not name.startswith("ipv6"):
            Path("/proc/sys/net", name).write_text(str(value))


def new_namespace() -> int:
    """It belongs to the host's user namespace, so a zone's root has no say over it."""
    with inside(None):
        configure(_QUIET | _ZONE)
        return os.open(_THIS_THREAD, os.O_RDONLY)


def ip(*commands: str, version: int | None = None, fds: Sequence[int] = ()) -> bytes:
    """Runs them in this thread's namespace, up to the first that fails.

    It takes a millisecond, where pyroute2 takes 45 to import and several for each link.
    """
    argv = [tools.find("ip"), *([f"-{version}"] if version else []), "-json", "-batch", "-"]
    script = "\n".join(commands).encode()
    done = subprocess.run(
        argv, input=script, capture_output=True, pass_fds=fds, env={}, check=False
    )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").partition("\n")[0].removesuffix(".")
        raise MiragedError(f"cannot set up a zone's link: {cause}. {_NEEDS}")
    return done.stdout


def addresses() -> list[str]:
    """Of this thread's namespace."""
    links = json.loads(ip("address show").decode(errors="replace"))  # A name may be any bytes.
    return [address["local"] for link in links for address in link["addr_info"]]


def raise_loopback() -> None:
    """Of this thread's namespace."""
    ip("link set lo up")


def bring_up(name: str, v4: str, v6: str, route: str) -> list[str]:
    """The commands for one end of a link. `route` has {} where each family's default goes."""
    commands = [f"link set {name} arp off up"]
    for address, default in [(f"{v4}/30", "0.0.0.0/0"), (f"{v6}/126 nodad", "::/0")]:
        if has_ipv6() or ":" not in address:
            commands += [f"address add {address} dev {name}", f"route add {route.format(default)}"]
    return commands


def _only_link() -> None:
    ip("link set lo up", *bring_up("eth0", ZONE_V4, ZONE_V6, "{} dev eth0"))


class Link:
    """A gateway namespace and a veth from it into a zone. Both end when the last socket in the
    gateway closes, so a zone that has lost its supervisor and its gate has no link at all."""

    def __init__(
        self,
        zone: int,
        ifindex: int,
        program: int | None,
        name: str = "eth0",
        zone_end: Callable[[], None] = _only_link,
    ) -> None:
        """`program` is None only for the throwaway twins of a proof."""
        self.gateway = new_namespace()
        self.ifindex = ifindex
        self._program = program
        self._program_id = 0 if program is None else libbpf.program_id(program)
        with inside(self.gateway):
            self._filters = tc.Filters()
        try:
            with inside(self.gateway):
                configure(_GATEWAY)
                ip(
                    f"link add zone index {ifindex} address {MAC} type veth "
                    f"peer name {name} address {MAC} netns /proc/self/fd/{zone}",
                    "link set lo up",
                    # Every address is the gateway's own, so nothing is ever routed onward.
                    *bring_up("zone", GATE_V4, GATE_V6, "local {} dev lo table main"),
                    fds=[zone],
                )
            if program is not None:
                self._filter(program)
            with inside(zone):  # No frame passes until this end is up too.
                zone_end()
        except BaseException:
            self.close()
            raise

    def new_socket(
        self, family: int = socket.AF_INET, kind: int = socket.SOCK_STREAM
    ) -> socket.socket:
        with inside(self.gateway):
            return socket.socket(family, kind)

    def listener(self) -> socket.socket:
        family = socket.AF_INET6 if has_ipv6() else socket.AF_INET
        with inside(self.gateway):
            return socket.create_server(
                ("", GATE_PORT), family=family, backlog=1024, dualstack_ipv6=has_ipv6()
            )

    def resolver(self) -> socket.socket:
        resolver = self.new_socket(kind=socket.SOCK_DGRAM)
        resolver.bind((GATE_V4, DNS_PORT))
        return resolver

    def missing_hooks(self) -> list[str]:
        in_place = self._filters.is_first(self.ifindex, tc.INGRESS, self._program_id)
        return [] if in_place else ["tc filter on the link to the gateway"]

    async def restore(self) -> None:
        if self._program is not None and self.missing_hooks():
            await asyncio.to_thread(self._filter, self._program)

    def _filter(self, program: int) -> None:
        with inside(self.gateway):
            try:
                if not tc.add_qdisc(self.ifindex):  # Whatever it holds is not ours.
                    tc.remove_qdisc(self.ifindex)
                    tc.add_qdisc(self.ifindex)
                tc.place(self.ifindex, tc.INGRESS, program)
            except OSError as error:
                raise MiragedError(f"cannot filter a link: {error.strerror}. {_NEEDS}") from None

    def close(self) -> None:
        self._filters.close()
        os.close(self.gateway)


def unlink(zone: int, name: str = "eth0") -> None:
    """Removes what is left of an earlier daemon's link."""
    with inside(zone), contextlib.suppress(MiragedError):
        ip(f"link del {name}")
