"""The one normal form of names, addresses and URLs.

The matcher judges it, the resolver looks it up and upstream receives it, so no two of them can
read a request differently. Each function returns that form or raises MalformedError.
"""

import ipaddress
import re
import socket
import unicodedata
from functools import cache, lru_cache
from urllib.parse import quote, unquote_to_bytes, urljoin

import msgspec

MAX_HOST = 253
MAX_TARGET = 8192  # Path and query together, before and after normalising.
MAX_DECODINGS = 3  # Layers of percent-encoding; a path with more is refused.

DEFAULT_PORTS = {"http": 80, "https": 443}

_NAME = re.compile(r"[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63})*")
# Like browsers and inet_aton, take any name that ends in a number for an address.
_NUMERIC = re.compile(r"(?:.*\.)?(?:[0-9]+|0x[0-9a-f]*)")
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:]*)(?::([0-9]{1,5}))?")
_URL = re.compile(rb"(?i)(https?)://([^/?]*)(.*)", re.DOTALL)

_PATH_SAFE = "/!$&'()*+,;=:@%"
# The group is not possessive: Debian 12's Python 3.11.2 would then take /a/. for plain.
_PLAIN_PATH = re.compile(rb"(?:/(?!\.)[\w.~!$&'()*+,=:@-]*+)+")
_ILLEGAL = re.compile(rb"[\x00-\x20\x7f#]|%(?![0-9a-fA-F]{2})")
_ESCAPE = re.compile(r"%[0-9a-fA-F]{2}")
# Servers variously cut a segment at ";", "?" or "#", and trim its blanks.
_ESCAPES_ITS_FOLDER = re.compile(r"[\x00-\x1f\x7f-\x9f\\]|%u[0-9a-fA-F]{4}|/ *\.[. ]*(?:[/;?#]|$)")
_QUERY_SEPARATOR = re.compile("[&;]")


class MalformedError(ValueError):
    """`reason` is stable, and goes into the record."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Url(msgspec.Struct, frozen=True, gc=False):
    """Every field is printable ASCII. An IPv6 host has no brackets."""

    scheme: str
    host: str
    port: int
    path: str
    query: str
    authority: str  # The Host header.
    target: str  # The path and the query.

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.target}"


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_address(host: str) -> bool:
    """Of a host in normal form."""
    return ":" in host or host.rpartition(".")[2].isdigit()


def parse_host(raw: bytes, wildcard: bool = False) -> str:
    """A lower-case name with no final dot, or an address in its usual spelling."""
    if wildcard and raw.startswith(b"*."):
        domain = parse_host(raw[2:])
        if is_address(domain):
            raise MalformedError("bad_host", "*. must be followed by a name, not an address")
        return f"*.{domain}"
    name = raw.lower().decode("latin-1").removesuffix(".")
    try:
        if len(name) <= MAX_HOST and _NAME.fullmatch(name):
            return socket.inet_ntoa(socket.inet_aton(name)) if _NUMERIC.fullmatch(name) else name
        if len(name) <= MAX_HOST and "%" not in name:
            address = ipaddress.IPv6Address(name[1:-1] if name[:1] + name[-1:] == "[]" else name)
            return str(address.ipv4_mapped or address)
    except (OSError, ValueError):
        pass
    raise MalformedError(
        "bad_host",
        f"the host is neither an address nor a name of at most {MAX_HOST} ASCII letters, digits, "
        "hyphens and dots, with at most 63 between dots",
    )


@lru_cache(maxsize=4096)
def parse_authority(raw: bytes, default_port: int = 0, wildcard: bool = False) -> tuple[str, int]:
    """A Host header or a CONNECT target. With no default, the port is required."""
    if b"@" in raw:
        raise MalformedError("bad_host", "a URL may not hold a user name or a password")
    match = _AUTHORITY.fullmatch(raw.decode("latin-1"))
    port = int(match[2] or default_port) if match else 0
    if not match or not 0 < port < 65536:
        raise MalformedError("bad_port", "the host must be followed by :PORT, from 1 to 65535")
    return parse_host(match[1].encode("latin-1"), wildcard), port


@lru_cache(maxsize=4096)
def _site(scheme: str, raw: bytes, wildcard: bool) -> tuple[str, int, str]:
    host, port = parse_authority(raw, DEFAULT_PORTS[scheme], wildcard)
    return host, port, endpoint(host, port).removesuffix(f":{DEFAULT_PORTS[scheme]}")


@cache
def _normal_escape(escape: str) -> str:
    """Upper case, or the character itself where no server tells the two apart."""
    return quote(unquote_to_bytes(escape), safe="")


def _check_decodings(path: str) -> None:
    """However often a server decodes the path, and folds its Unicode, it stays in its folder."""
    for _ in range(MAX_DECODINGS + 1):
        if _ESCAPES_ITS_FOLDER.search(path):
            raise MalformedError(
                "bad_path", "the path holds a dot segment, a backslash or a control character"
            )
        try:
            decoded = unicodedata.normalize("NFKC", unquote_to_bytes(path).decode())
        except UnicodeDecodeError:
            raise MalformedError("bad_path", "the path is not UTF-8") from None
        if decoded == path:
            return
        path = decoded
    raise MalformedError("bad_path", "the path is percent-encoded too many times over")


def _path(raw: bytes) -> str:
    if _PLAIN_PATH.fullmatch(raw):
        return raw.decode()
    if not raw.startswith(b"/") or _ILLEGAL.search(raw):
        raise MalformedError(
            "bad_path", "a path starts with /, and holds no blank, control byte, # or stray %"
        )
    # apt asks a flat repository for /./Packages.
    path = re.sub(r"/\.(?=/)", "", quote(raw, safe=_PATH_SAFE))
    path = _ESCAPE.sub(lambda match: _normal_escape(match[0]), path)
    _check_decodings(path)
    return path


def _query(raw: bytes) -> str:
    """Escapes stay as they were written, because a signed URL's signature covers them."""
    if _ILLEGAL.search(raw):
        raise MalformedError("bad_query", "the query holds a blank, a control byte, # or a stray %")
    return quote(raw, safe=_PATH_SAFE + "?[]")


def request_url(scheme: str, authority: bytes, target: bytes, wildcard: bool = False) -> Url:
    """From a Host header and a target that starts with a slash."""
    if len(target) <= MAX_TARGET:
        host, port, named = _site(scheme, authority, wildcard)
        raw_path, _, raw_query = target.partition(b"?")
        path, query = _path(raw_path), _query(raw_query) if raw_query else ""
        whole = f"{path}?{query}" if query else path
        if len(whole) <= MAX_TARGET:
            return Url(scheme, host, port, path, query, named, whole)
    raise MalformedError("url_too_long", f"the path and query are over {MAX_TARGET} bytes")


def parse_url(raw: bytes, wildcard: bool = False) -> Url:
    match = _URL.fullmatch(raw)
    if not match:
        raise MalformedError("bad_url", "a URL starts with http:// or https://")
    scheme, authority, target = match.groups()
    if not target.startswith(b"/"):
        target = b"/" + target
    return request_url(scheme.lower().decode(), authority, target, wildcard)


def join(base: Url, location: bytes) -> Url:
    """Where a Location header leads."""
    reference = quote(location.partition(b"#")[0], safe=_PATH_SAFE + "?[]")
    try:
        absolute = urljoin(str(base), reference)
    except ValueError:
        raise MalformedError("bad_url", "the redirect's location is not a URL") from None
    return parse_url(absolute.encode())


def query_keys(query: str) -> set[str]:
    """Some servers also split at ";", so what follows one counts as a key."""
    return {pair.partition("=")[0] for pair in _QUERY_SEPARATOR.split(query) if pair}
