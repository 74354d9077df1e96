"""What a policy may name: hosts, URLs, endpoints, ranges and pins.

Each function gives the normal form, or raises ValueError.
"""

from functools import cache, lru_cache
from ipaddress import ip_address, ip_network
from typing import Any

from miraged.policy import normal
from miraged.policy.normal import Url
from miraged.schema import at

_MAPPED = ip_network("::ffff:0:0/96")
_LINKS = (ip_network("198.18.0.0/15"), ip_network("fd6d:6972:6167::/48"))


@cache
def public_suffix_file() -> bytes:
    """The gate reads it while it can. Only a wildcard is worth the 20 ms of parsing it."""
    import publicsuffixlist

    with open(publicsuffixlist.PSLFILE, "rb") as file:
        return file.read()


@cache
def _public_suffixes() -> Any:
    from publicsuffixlist import PublicSuffixList

    return PublicSuffixList(public_suffix_file())


def _check_host(host: str) -> None:
    """Refuses a host that no rule can usefully name."""
    if host.startswith("*.") and _public_suffixes().is_public(host[2:]):
        raise ValueError(f"anyone can register a name under {host[2:]}: name a domain below it")
    address = ip_address(host) if normal.is_address(host) else None
    if host == "localhost" or (address and (address.is_loopback or address.is_unspecified)):
        raise ValueError(
            f"in a sandbox, {host} is the sandbox itself. To reach a service on the host, use a "
            "name here and pin it, as in hosts: {service.internal: 127.0.0.1}"
        )
    if address and (address.is_multicast or any(address in link for link in _LINKS)):
        raise ValueError(f"{host} is a multicast address, or one that miraged's links use")


@lru_cache(1 << 14)  # Each is checked, compiled and given to the kernel.
def rule_url(value: str) -> Url:
    url = normal.parse_url(value.encode(), wildcard=True)
    _check_host(url.host)
    if url.query:
        raise ValueError("a rule's URL takes no query: list the keys that may be sent in `query`")
    if "*" in url.path:
        raise ValueError("a path takes no *: end it with / to cover everything below it")
    return url


def rule_endpoint(value: str) -> tuple[str, int]:
    if "/" in value:
        raise ValueError("write HOST:PORT, not a URL")
    host, port = normal.parse_authority(value.encode(), wildcard=True)
    _check_host(host)
    return host, port


def rule_urls(key: str, values: list[str], folder: bool = False) -> list[str]:
    urls = []
    for index, value in enumerate(values):
        with at(key, index):
            url = str(rule_url(value))
        urls.append(url.removesuffix("/") + "/" if folder else url)
    return list(dict.fromkeys(urls))


def _pin(value: str) -> str:
    """Only the plain spelling: whoever writes 010.0.0.1 does not mean 8.0.0.1."""
    if "/" in value:
        return str(ip_network(value))
    try:
        return normal.parse_host(str(ip_address(value)).encode())
    except ValueError:
        raise ValueError(f"{value!r} is not an address, or a range like 10.0.0.0/8") from None


def rule_range(value: str) -> str:
    network = ip_network(_pin(value))
    if "%" in value or network.network_address in _MAPPED:
        raise ValueError("write the plain range, with no zone id, and IPv4 as IPv4")
    if network.is_loopback or network.is_multicast:
        raise ValueError(f"{network} is loopback or multicast, which no rule can open")
    return str(network)


def pins_of(hosts: dict[str, str]) -> dict[str, str]:
    pins: dict[str, str] = {}
    for key, value in hosts.items():
        with at("hosts", key):
            name = normal.parse_host(key.encode(), wildcard=True)
            if normal.is_address(name):
                raise ValueError("pin a name: an address in a rule needs no pin")
            _check_host(name)
            if name in pins:
                raise ValueError(f"{name} is pinned twice")
            pins[name] = _pin(value)
    return dict(sorted(pins.items()))
