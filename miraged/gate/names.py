"""The addresses that the gate gives out for names. None is real: all lead to the gate."""

import zlib
from ipaddress import ip_network

from miraged.addresses import VIRTUAL_V4
from miraged.gate.limits import MAX_NAMES
from miraged.policy.model import Policy
from miraged.policy.targets import rule_endpoint

_RANGE = ip_network(VIRTUAL_V4)
_SHARED = str(_RANGE[1])
_OWN = range(2, _RANGE.num_addresses - 1)


class Names:
    """HTTP and TLS say which host they want, so such names share one address.

    Raw TCP does not, so a name that may carry it gets its own. That comes from a hash of the
    name, and so stays the same when another gate takes over.
    """

    def __init__(self) -> None:
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def adopt(self, policy: Policy) -> None:
        """Addresses already given out stay, since a workload may have kept them."""
        hosts = {rule_endpoint(allow.tcp)[0] for allow in policy.allow if allow.tcp}
        wildcards = tuple(host[1:] for host in hosts if host.startswith("*."))
        self._suffixes = ("",) if policy.mode == "audit" else wildcards
        self._room = len(hosts) + MAX_NAMES
        for host in sorted(hosts - self._addresses.keys()):
            self._assign(host)

    def address(self, name: str) -> str:
        known = name in self._addresses
        if not known and name.endswith(self._suffixes) and len(self._names) < self._room:
            self._assign(name)
        return self._addresses.get(name, _SHARED)

    def host(self, address: str) -> str:
        """Who was meant by dialling `address`. Empty if it cannot be told."""
        if ":" in address or ip_network(address).network_address not in _RANGE:
            return address
        return self._names.get(address, "")

    def _assign(self, name: str) -> None:
        if len(self._names) < len(_OWN):
            index = zlib.crc32(name.encode())
            while (address := str(_RANGE[_OWN[index % len(_OWN)]])) in self._names:
                index += 1
            self._addresses[name], self._names[address] = address, name
