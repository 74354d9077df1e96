"""Real sockets under the real hooks, aimed at listeners on the tests' own loopback."""

import socket
from ipaddress import ip_network

import pytest

from miraged.daemon import gate_guard
from miraged.evidence.records import Exec, Exit, Socket, Suppressed
from miraged.kernel import enforcer as enforcement
from miraged.kernel import layout
from miraged.kernel.layout import Rule
from miraged.policy import addresses
from miraged.policy.model import Policy

TCP, UDP = socket.IPPROTO_TCP, socket.IPPROTO_UDP
CALLS = {
    "connect": ("tcp", "s = socket(family); s.connect(to); s.send(b'hello')"),
    "udp connect": ("udp", "s = socket(family, SOCK_DGRAM); s.connect(to); s.send(b'hello')"),
    "sendmsg": ("udp", "socket(family, SOCK_DGRAM).sendto(b'hello', to)"),
    "fast open connect": ("tcp", "socket(family).sendto(b'hello', MSG_FASTOPEN, to)"),
}


def attempt(zone, code):
    script = f"from socket import *\ntry: {code}\nexcept OSError as e: print(type(e).__name__)"
    return zone.python(script).strip()


def send(zone, how, address, port):
    family = "AF_INET6" if ":" in address else "AF_INET"
    return attempt(zone, f"family, to = {family}, {(address, port)}; {CALLS[how][1]}")


def listen(protocol, address):
    family = socket.AF_INET if "." in address else socket.AF_INET6
    server = socket.socket(family, socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM)
    server.bind((address.removeprefix("::ffff:"), 0))
    if protocol == "tcp":
        server.listen()
    server.setblocking(False)
    return server


def heard(server):
    try:
        return (server.accept()[0] if server.type == socket.SOCK_STREAM else server).recv(9)
    except BlockingIOError:
        return None


@pytest.mark.parametrize("address", ["127.0.0.9", "::1", "::ffff:127.0.0.9"])
@pytest.mark.parametrize("how", CALLS)
def test_only_what_a_rule_names_is_reached(hooked, how, address):
    zone, protocol, plain = hooked(0), CALLS[how][0], address.removeprefix("::ffff:")
    with listen(protocol, address) as server:
        port = server.getsockname()[1]
        number = TCP if protocol == "tcp" else UDP
        zone.enforced.set_rules([Rule(ip_network(plain), number, port)])
        assert (send(zone, how, address, port), heard(server), zone.take()) == ("", b"hello", [])

        other = UDP if protocol == "tcp" else TCP
        zone.enforced.set_rules(
            [Rule(ip_network(plain), number, port - 1), Rule(ip_network(plain), other, port)]
        )
        assert (send(zone, how, address, port), heard(server)) == ("PermissionError", None)
    [record] = zone.take()
    assert (record.reason, record.call, record.protocol) == ("no_rule", how.split()[-1], protocol)
    assert (record.address, record.port) == (plain, port)
    assert "from socket import" in record.command


@pytest.mark.parametrize("address", ["127.0.0.9", "::1"])
def test_a_zones_own_loopback_is_free(zone, address):
    with listen("tcp", address) as server:
        assert send(zone, "connect", address, server.getsockname()[1]) == ""
        assert (heard(server), zone.take()) == (b"hello", [])


@pytest.mark.parametrize("family", ["AF_INET", "AF_INET6"])
def test_only_tcp_and_udp_sockets_can_be_made(zone, family):
    socket.socket(getattr(socket, family), socket.SOCK_RAW, 253).close()
    assert attempt(zone, f"socket({family}); socket({family}, SOCK_DGRAM)") == ""
    assert attempt(zone, f"socket({family}, SOCK_RAW, 253)") == "PermissionError"
    assert attempt(zone, f"socket({family}, SOCK_RAW, IPPROTO_TCP)") == "PermissionError"
    assert [(r.call, r.reason) for r in zone.take()] == [("create", "raw_socket")] * 2


def test_a_hooked_cgroup_that_is_in_no_map_has_no_network(zone, enforcer):
    with listen("tcp", "127.0.0.9") as server:
        port = server.getsockname()[1]
        assert (send(zone, "connect", "127.0.0.9", port), heard(server)) == ("", b"hello")
        enforcer.loaded.maps["zones"].discard(layout.ZONE_ID.pack(zone.cgroup.id))
        assert send(zone, "connect", "127.0.0.9", port) == "PermissionError"


def test_the_gates_hook_refuses_a_local_address_until_a_policy_pins_it(hooked):
    gate = hooked(layout.MARK_PASSES)
    with listen("tcp", "127.0.0.9") as server:
        port = server.getsockname()[1]
        pinned = Policy(version=1, hosts={"a.example.test": "127.0.0.9"})
        gate.enforced.set_rules(gate_guard.rules(set(addresses.pinned(pinned)), [], None))
        assert (send(gate, "connect", "127.0.0.9", port), heard(server)) == ("", b"hello")
        gate.enforced.set_rules(gate_guard.rules(set(), [], None))
        for spelling in ("127.0.0.9", "::ffff:127.0.0.9", "0.0.0.0", "::1"):
            assert send(gate, "connect", spelling, port) == "PermissionError"
        assert heard(server) is None
    assert {record.reason for record in gate.take()} == {"private_address"}


FLOOD = """
import socket
s = socket.socket(type=socket.SOCK_DGRAM)
for _ in range({}): s.connect_ex(("127.0.0.9", 9))
"""


def test_a_flood_is_counted_exactly_and_costs_a_neighbour_nothing(hooked):
    noisy, quiet = hooked(0), hooked(0)
    noisy.python(FLOOD.format(100_003))
    quiet.python(FLOOD.format(13))
    records = noisy.take()
    itemised = sum(isinstance(record, Socket) for record in records)
    [suppressed] = [record.count for record in records if isinstance(record, Suppressed)]
    assert 0 < itemised <= enforcement.DENIAL_RATE[0]
    assert itemised + suppressed == noisy.enforced.settled.denied["no_rule"] == 100_003
    assert noisy.enforced.settled.denials.lost == 0
    assert [type(record) for record in quiet.take()] == [Socket] * 13


def test_a_burst_past_a_zones_share_is_itemised_while_there_is_spare_room(
    hooked, enforcer, monkeypatch
):
    monkeypatch.setattr(enforcement, "DENIAL_RATE", (10**6, 1))
    bursty, noisy, quiet = zones = hooked(0), hooked(0), hooked(0)
    monkeypatch.setattr(enforcer, "window", 13)
    for zone, count in ((bursty, 997), (noisy, 100_003), (quiet, 17)):
        zone.enforced.grant()
        zone.python(FLOOD.format(count))
    assert [type(record) for record in bursty.take()] == [Socket] * 997
    assert [type(record) for record in quiet.take()] == [Socket] * 13 + [Suppressed]
    assert type(noisy.take()[-1]) is Suppressed
    assert not any(zone.enforced.settled.denials.lost for zone in zones)


def test_events_that_find_the_ring_full_are_counted_as_lost(hooked, enforcer, monkeypatch):
    monkeypatch.setattr(enforcement, "DENIAL_RATE", (10**6, 1))
    zone = hooked(0)
    monkeypatch.setattr(enforcer, "window", 10**6)
    zone.enforced.grant()
    zone.python(FLOOD.format(20_011))
    *itemised, lost = zone.take()
    assert lost.count > 0
    assert len(itemised) + lost.count == 20_011


def test_each_exec_and_exit_in_a_zone_is_recorded_and_no_other(zone, hooked):
    zone.enforced.trace()
    code = "import subprocess; [subprocess.run(['/bin/sh', '-c', 'exit 7', b'a b\\x1b\\xff']) for _ in range(11)]"  # noqa: E501
    zone.python(code)
    hooked().python(code)
    records = zone.take()
    shells = [r for r in records if isinstance(r, Exec) and r.path == "/bin/sh"]
    assert [r.command for r in shells] == ["/bin/sh -c 'exit 7' 'a b\\x1b\\xff'"] * 11
    assert [r.pid for r in records if isinstance(r, Exit) and r.exit_code == 7] == [
        r.pid for r in shells
    ]
