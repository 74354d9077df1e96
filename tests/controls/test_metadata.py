"""A range never takes in a cloud's metadata service. Nothing here sends a packet."""

from ipaddress import ip_network

import pytest

from miraged.daemon import gate_guard
from miraged.policy.matching import Matcher
from miraged.policy.model import Policy

cases = pytest.mark.parametrize(
    ("wide", "service", "neighbour"),
    [
        ("169.254.0.0/16", "169.254.169.254", "169.254.169.253"),
        ("100.64.0.0/10", "100.100.100.200", "100.100.100.201"),
        ("fd00::/8", "fd00:ec2::254", "fd00:ec2::255"),
    ],
)


@cases
def test_a_name_may_use_it_only_if_pinned_to_that_very_address(wide, service, neighbour):
    rules = Matcher(Policy(version=1, hosts={"wide.test": wide, "exact.test": service}))
    assert rules.may_use("wide.test", neighbour)
    assert rules.may_use("exact.test", service)
    assert not rules.may_use("wide.test", service)


@cases
def test_the_gates_hook_is_given_the_same_rules(wide, service, neighbour):
    def refused(address, *pins):
        rules = gate_guard.rules(set(map(ip_network, pins)), [], None)
        held = {rule.network: rule for rule in rules if (rule.protocol, rule.port) == (6, 0)}
        covering = [network for network in held if network.overlaps(ip_network(address))]
        return held[max(covering, key=lambda network: network.prefixlen)].reason != "none"

    assert (refused(neighbour, wide), refused(service, wide, service)) == (False, False)
    assert refused(service, wide)
