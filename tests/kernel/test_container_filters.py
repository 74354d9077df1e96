"""Built frames through the filters on a container's own veth, by BPF_PROG_TEST_RUN."""

from ipaddress import ip_address, ip_interface

import pytest

from miraged.containers import rules
from miraged.containers.interfaces import Network
from miraged.containers.kit import Kit
from miraged.kernel import layout, programs
from miraged.policy.model import Allow, Policy
from tests.kernel.test_veth_filter import ACK, DROP, SYN, TEST_RUN_IFINDEX, UDP, frame, verdict

OWN = {4: "192.0.2.2", 6: "2001:db8:1::2"}
ROUTER = {4: "192.0.2.1", 6: "2001:db8:1::1"}
STRANGER = {4: "192.0.2.9", 6: "2001:db8:1::9"}
PEER = {4: "198.51.100.7", 6: "2001:db8:2::7"}
MAC = bytes.fromhex("020000000002")

both = pytest.mark.parametrize("version", [4, 6])


@pytest.fixture(scope="module")
def kit(enforcer):
    loaded = Kit(enforcer)
    yield loaded
    loaded.close()


class Link:
    def __init__(self, kit, zone):
        self._kit, self.zone = kit, zone
        entry = layout.OWN_LINK.pack(zone.cgroup.id, MAC)
        kit.maps["own_links"][layout.IFINDEX.pack(TEST_RUN_IFINDEX)] = entry
        self.permit(*PEER.values())

    def permit(self, *ranges, inbound=()):
        allow = [Allow(cidr=network, ports=[5432]) for network in ranges]
        addresses = [ip_interface(f"{OWN[4]}/24"), ip_interface(f"{OWN[6]}/64")]
        own = Network([], addresses, list(map(ip_address, ROUTER.values())), [])
        policy = Policy(version=1, allow=allow, inbound=list(inbound))
        self.zone.enforced.set_rules(rules.for_container(policy, own))
        self.zone.enforced.lease(True)

    def sent(self, data, mac=MAC):
        passed, records = self._run(programs.SENT_FILTER, data[:6] + mac + data[12:])
        assert not (passed and records)
        return "allowed" if passed else records[0].reason if records else "dropped"

    def received(self, data):
        passed, records = self._run(programs.RECEIVE_FILTER, data)
        assert not records
        return passed

    def _run(self, program, data):
        return verdict(self._kit.programs[program], data) != DROP, self.zone.take()


@pytest.fixture
def link(kit, zone):
    return Link(kit, zone)


def out(version, **change):
    return frame(version, **{"source": OWN[version], "to": PEER[version], "port": 5432, **change})


def back(version, **change):
    ends = {"source": PEER[version], "to": OWN[version], "sport": 5432, "flags": ACK}
    return frame(version, **{**ends, **change})


def arp(sender, target, mac=MAC):
    body = mac + ip_address(sender).packed + bytes(6) + ip_address(target).packed
    return bytes(12) + bytes.fromhex("0806 0001 0800 06 04 0001") + body


def icmp6(kind, source, to, target="::", more=b""):
    header = frame(6, 58, source=source, to=to, cut=0)
    return header + bytes([kind]) + bytes(7) + ip_address(target).packed + bytes(8) + more


@both
def test_a_cidr_rule_passes_its_range_and_ports_from_the_containers_own_addresses(link, version):
    assert (link.sent(out(version)), link.sent(out(version, protocol=UDP))) == ("allowed",) * 2
    assert link.sent(out(version, port=5433)) == "no_rule"
    assert link.sent(out(version, to=ROUTER[version])) == "no_rule"
    assert link.sent(out(version, source=STRANGER[version])) == "forged_source"
    assert link.sent(out(version), mac=bytes(6)) == "forged_source"
    assert link.sent(out(version, protocol=132)) == "protocol"


def test_a_rule_for_the_gate_opens_nothing_on_the_containers_own_network(link):
    assert link.sent(out(4, to="198.18.0.1", port=3128)) == "no_rule"


def test_all_of_ipv6_is_none_of_ipv4(link):
    link.permit("::/0")
    assert (link.sent(out(6)), link.sent(out(4))) == ("allowed", "no_rule")


@both
def test_a_cidr_peer_may_answer_but_not_call(link, version):
    assert link.received(back(version))
    for change in (
        {"flags": SYN},
        {"sport": 1},
        {"source": ROUTER[version]},
        {"to": PEER[version]},
    ):
        assert not link.received(back(version, **change))


@both
def test_an_inbound_port_answers_only_whoever_called_it(link, version):
    link.permit(inbound=[8000])
    answer = out(version, sport=8000, flags=SYN | ACK)
    assert not link.received(back(version, port=8000))
    assert link.sent(answer) == "no_rule"
    assert not link.received(back(version, port=8001, flags=SYN))
    assert link.received(back(version, port=8000, flags=SYN))
    assert link.sent(answer) == "allowed"
    assert link.sent(out(version, sport=8000, flags=SYN)) == "no_rule"
    assert link.sent(out(version, sport=8000, flags=ACK, to=ROUTER[version])) == "no_rule"
    link.permit()
    assert link.sent(answer) == "no_rule"


@both
def test_nothing_passes_without_the_lease(link, version):
    assert (link.sent(out(version)), link.received(back(version))) == ("allowed", True)
    link.zone.enforced.lease(False)
    assert (link.sent(out(version)), link.received(back(version))) == ("lease_expired", False)


def test_arp_passes_only_for_a_neighbour_that_a_rule_needs(link):
    assert link.sent(arp(OWN[4], ROUTER[4])) == "allowed"
    assert link.received(arp(ROUTER[4], OWN[4]))
    assert link.sent(arp(OWN[4], STRANGER[4])) == "dropped"
    assert not link.received(arp(STRANGER[4], OWN[4]))
    assert link.sent(arp(STRANGER[4], ROUTER[4])) == "forged_source"
    assert link.sent(arp(OWN[4], ROUTER[4], bytes(6))) == "forged_source"
    assert link.sent(arp(OWN[4], ROUTER[4]) + b"a note") == "malformed"
    link.permit()
    assert link.sent(arp(OWN[4], ROUTER[4])) == "dropped"


def test_neighbour_discovery_is_held_to_the_same(link):
    assert link.sent(icmp6(135, OWN[6], "ff02::1:ff00:1", ROUTER[6])) == "allowed"
    assert link.sent(icmp6(136, OWN[6], ROUTER[6], OWN[6])) == "allowed"
    assert link.sent(icmp6(135, OWN[6], "ff02::1:ff00:9", STRANGER[6])) == "dropped"
    assert link.sent(icmp6(135, OWN[6], "2001:db8:9::9", ROUTER[6])) == "dropped"
    assert link.sent(icmp6(136, OWN[6], ROUTER[6], STRANGER[6])) == "dropped"
    assert link.sent(icmp6(136, OWN[6], ROUTER[6], OWN[6], b"a note")) == "malformed"
    assert link.sent(icmp6(134, OWN[6], "ff02::1")) == "multicast"
    assert link.sent(icmp6(128, OWN[6], PEER[6])) == "protocol"


def test_what_a_kernel_sends_unasked_is_dropped_with_no_record(link):
    for data in (
        icmp6(133, "fe80::2", "ff02::2"),
        icmp6(135, "::", "ff02::1:ff00:2", OWN[6]),
        icmp6(1, OWN[6], PEER[6]),
        out(6, protocol=0, to="ff02::16"),
        out(4, protocol=2, to="224.0.0.22", options=b"\x94\4\0\0"),
    ):
        assert link.sent(data) == "dropped"


def test_a_range_does_not_take_in_a_clouds_metadata_service(link):
    def sent(address):
        return link.sent(out(4, to=address))

    link.permit("0.0.0.0/0")
    assert (sent("169.254.169.253"), sent("169.254.169.254")) == ("allowed", "no_rule")
    link.permit("0.0.0.0/0", "169.254.169.254/32")
    assert sent("169.254.169.254") == "allowed"
