"""Which addresses the gate may connect to, and under which names."""

from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from typing import TYPE_CHECKING

from miraged.policy.normal import is_address

if TYPE_CHECKING:
    from miraged.policy.model import Policy

Network = IPv4Network | IPv6Network

PRIVATE: list[Network] = [
    ip_network(network)
    for network in (
        "0.0.0.0/8",  # Linux takes 0.0.0.0 for this host.
        "10.0.0.0/8",
        "100.64.0.0/10",  # Carrier NAT, overlay networks and one cloud's metadata service.
        "127.0.0.0/8",
        "168.63.129.16/32",  # Azure's host agent, on an address that looks public.
        "169.254.0.0/16",  # Link-local, with most metadata services.
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.88.99.0/24",  # 6to4 relays.
        "192.168.0.0/16",
        "198.18.0.0/15",  # The zones' own links.
        "224.0.0.0/3",  # Multicast, reserved and broadcast.
        # All of IPv6 but global unicast, 2000::/3. That takes in loopback, unique-local,
        # link-local, multicast, and the mapped, compatible and NAT64 forms of IPv4.
        "::/3",
        "4000::/2",
        "8000::/1",
        "2001::/32",  # Teredo and 6to4 hold an IPv4 address too.
        "2002::/16",
    )
]

# Clouds hand out the host's credentials here, so no range opens these: each must be named itself.
METADATA: list[Network] = [
    ip_network(address)
    for address in (
        *("169.254.169.254", "169.254.170.2", "169.254.170.23", "100.100.100.200"),
        *("168.63.129.16", "fd00:ec2::254", "fd00:ec2::23", "fd20:ce::254"),
    )
]


def opens(network: Network, address: str) -> bool:
    """Whether a pin or a `cidr` rule takes the address in."""
    parsed = ip_address(address)
    return parsed in network and (
        network.num_addresses == 1 or not any(parsed in service for service in METADATA)
    )


@lru_cache(maxsize=4096)
def is_private(address: str) -> bool:
    parsed = ip_address(address)
    return any(parsed in network for network in PRIVATE)


def pinned(policy: "Policy") -> list[Network]:
    """What the policy opens despite PRIVATE: its `hosts`, and addresses written in its rules."""
    written = [host for host, _ in policy.endpoints(redirects=True) if is_address(host)]
    return [ip_network(pin) for pin in dict.fromkeys([*policy.hosts.values(), *written])]


def dialled(policy: "Policy") -> list[tuple[str, int]]:
    """Addresses and ports that a workload may connect to without asking for a name first."""
    return [(host, port) for host, port in policy.endpoints() if is_address(host)]
