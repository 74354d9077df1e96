"""Decides requests. The cost depends on the request's labels and folders, not on the rules.

Rules only add. Of those that allow a request the most specific decides: an exact host before a
wildcard, then the longest path, then the first written. Audit mode is the gate's business.
"""

import base64
import re
from collections import defaultdict
from functools import lru_cache
from ipaddress import ip_network
from typing import Generic, Literal, TypeVar

import msgspec

from miraged.policy.addresses import is_private, opens
from miraged.policy.model import (
    DEFAULT_BUDGET,
    READ_METHODS,
    Allow,
    Credentials,
    Kind,
    Policy,
    Repository,
)
from miraged.policy.normal import Url, is_address, query_keys
from miraged.policy.presets import PLAIN, PRESETS, Headers, Preset, Shape
from miraged.policy.targets import rule_endpoint, rule_url

T = TypeVar("T")


class Rule(msgspec.Struct, frozen=True, eq=False):
    name: str  # For records, and the key under which `upload` is counted.
    kind: Kind | Literal["repository"]
    upload: int
    credentials: Credentials | None = None
    headers: Headers = ()  # A repository's fixed request headers.
    carried: frozenset[bytes] = frozenset()  # Copied from a redirect to the reply that ends it.
    redirects: bool = False  # Whether the policy lists any.
    budget: int | None = None  # New information a day. With None, it is not counted.
    host: str = ""  # As the policy writes these two. What a request adds is the agent's choice.
    path: str = ""


class Decision(msgspec.Struct, frozen=True, gc=False):
    allowed: bool
    reason: str = ""
    rule: Rule | None = None  # In a denial, the rule that came closest.
    quiet: bool = False
    package: bool = False
    accepts: tuple[bytes, ...] = ()

    def accept(self, offered: bytes) -> bytes:
        """A repository's Accept header: the client picks among fixed values."""
        for value in self.accepts:
            if value.partition(b",")[0].partition(b";")[0] in offered:
                return value
        return b"*/*"


def credential_header(credentials: Credentials, secret: bytes) -> tuple[bytes, bytes]:
    """The header that carries a secret, given its file's content."""
    value = secret.removeprefix(b"\xef\xbb\xbf").strip()
    if not re.fullmatch(rb"[^\x00-\x1f\x7f]+", value):
        raise ValueError(f"{credentials.file} must hold the secret alone, on one line")
    if credentials.scheme == "basic":
        value = b"Basic " + base64.b64encode(credentials.username.encode() + b":" + value)
    elif credentials.scheme == "bearer":
        value = b"Bearer " + value
    return credentials.header.encode(), value


def patterns(host: str) -> list[str]:
    """The ways in which a policy can name a host, the most specific first."""
    found = [host]
    if not is_address(host):
        while host := host.partition(".")[2]:
            found.append(f"*.{host}")
    return found


class _Places(Generic[T]):
    """Values filed under URLs. A path that ends in a slash covers what is below it."""

    def __init__(self) -> None:
        self._sites: dict[tuple[str, str, int], dict[str, list[T]]] = {}
        self._longest = 0

    def add(self, url: Url, path: str, value: T) -> None:
        site = self._sites.setdefault((url.scheme, url.host, url.port), {})
        site.setdefault(path, []).append(value)
        self._longest = max(self._longest, len(path))

    def sites(self, scheme: str, host: str, port: int) -> list[dict[str, list[T]]]:
        named = (self._sites.get((scheme, pattern, port)) for pattern in patterns(host))
        return [site for site in named if site]

    def covering(self, url: Url) -> list[T]:
        return self.within(self.sites(url.scheme, url.host, url.port), url.path)

    def within(self, sites: list[dict[str, list[T]]], path: str) -> list[T]:
        found: list[T] = []
        for site in sites:
            if path in site:
                found += site[path]
            end = min(len(path) - 1, self._longest)
            while (end := path.rfind("/", 0, end)) >= 0:
                found += site.get(path[: end + 1], ())
        return found


class _Entry(msgspec.Struct, frozen=True):
    """Requests that a rule allows at one place."""

    decision: Decision
    methods: frozenset[str]
    keys: frozenset[str] = frozenset()
    query: re.Pattern[str] | None = None  # In place of `keys`: the whole query.
    path: re.Pattern[str] | None = None
    start: int = 0  # Where in the path `path` begins.

    def objection(self, method: str, url: Url, has_body: bool) -> str:
        if self.path and not self.path.fullmatch(url.path, self.start):
            return "path_not_allowed"
        if method not in self.methods:
            return "method_not_allowed"
        if self.query:
            if not self.query.fullmatch(url.query):
                return "query_not_allowed"
        elif url.query and not query_keys(url.query) <= self.keys:
            return "query_not_allowed"
        return "body_not_allowed" if has_body and method in READ_METHODS else ""


_READ = frozenset(READ_METHODS)
_ALLOWED = Decision(True)
_HOSTS_REMEMBERED = 256


class Matcher:
    """Takes names and URLs in normal form. Never looks a name up."""

    def __init__(self, policy: Policy) -> None:
        self._entries = _Places[_Entry]()
        self._chatter = _Places[tuple[re.Pattern[str], int]]()
        self._hops: dict[Rule, _Places[bool]] = defaultdict(_Places)
        self._quiet = set(policy.quiet)
        self._pins = policy.hosts
        self._ranges = {name: ip_network(pin) for name, pin in policy.hosts.items()}
        self._written = {host for host, _ in policy.endpoints(redirects=True)}
        self._endpoints = dict.fromkeys(policy.endpoints(), _ALLOWED)
        self._names = {host for host, _ in self._endpoints}
        for repository in policy.repositories:
            for url in repository.urls:
                self._add_repository(repository, rule_url(url))
        for allow in policy.allow:
            if not allow.cidr:
                self._add_allow(allow)
        self._sites = lru_cache(_HOSTS_REMEMBERED)(self._entries.sites)

    def http(self, method: str, url: Url, has_body: bool = False) -> Decision:
        reason, closest = "", None
        sites = self._sites(url.scheme, url.host, url.port)
        for entry in self._entries.within(sites, url.path):
            objection = entry.objection(method, url, has_body)
            if not objection:
                return entry.decision
            if not reason or (reason == "path_not_allowed" != objection):
                reason, closest = objection, entry.decision.rule
        if not reason:
            reason = "path_not_allowed" if sites else self._why_not(url.host)
        if is_push(url):
            reason = "git_push"
        chatter = any(path.fullmatch(url.path, at) for path, at in self._chatter.covering(url))
        return Decision(False, reason, closest, chatter or self.is_quiet(url.host))

    def redirect(self, rule: Rule, url: Url) -> Decision:
        """May the gate itself follow a redirect to here, for a request that `rule` allowed?"""
        if rule in self._hops and self._hops[rule].covering(url):
            return Decision(True, rule=rule)
        return Decision(False, "redirect_not_allowed", rule, self.is_quiet(url.host))

    def connect(self, host: str, port: int) -> Decision:
        """Allowed with a `tcp` or `tunnel` rule, or with none: then each request is judged."""
        for pattern in patterns(host):
            if decision := self._endpoints.get((pattern, port)):
                return decision
        return Decision(False, self._why_not(host), quiet=self.is_quiet(host))

    def dns(self, name: str) -> Decision:
        if any(pattern in self._names for pattern in patterns(name)):
            return _ALLOWED
        return Decision(False, "host_not_allowed", quiet=self.is_quiet(name))

    def is_quiet(self, host: str) -> bool:
        return any(pattern in self._quiet for pattern in patterns(host))

    def is_pinned(self, host: str) -> bool:
        """Whether the policy, and not DNS alone, says where the host is."""
        in_hosts = any(pattern in self._pins for pattern in patterns(host))
        return in_hosts or (is_address(host) and host in self._written)

    def fixed_address(self, host: str) -> str | None:
        """The address of a host that needs no look-up: it is one, or is pinned to one."""
        pin = next((self._pins[name] for name in patterns(host) if name in self._pins), None)
        if pin is None:
            return host if is_address(host) else None
        return None if "/" in pin else pin

    def may_use(self, host: str, address: str) -> bool:
        """May the gate connect to `address` for `host`? If not, the reason is private_address."""
        for pattern in patterns(host):
            if pattern in self._ranges:
                return opens(self._ranges[pattern], address)
        return not is_private(address) or (host == address and self.is_pinned(host))

    def _why_not(self, host: str) -> str:
        return "port_not_allowed" if self.dns(host).allowed else "host_not_allowed"

    def _rule(
        self, name: str, source: Repository | Allow, host: str, path: str, preset: Preset = PLAIN
    ) -> Rule:
        rule = Rule(
            name,
            source.kind if isinstance(source, Allow) else "repository",
            source.upload,
            source.credentials,
            preset.headers,
            preset.carried,
            bool(source.redirects),
            DEFAULT_BUDGET if source.budget is None and host.startswith("*.") else source.budget,
            host,
            path,
        )
        for url in map(rule_url, source.redirects):
            self._hops[rule].add(url, url.path, True)
        return rule

    def _add_repository(self, repository: Repository, url: Url) -> None:
        preset = PRESETS.get(repository.preset, PLAIN)
        rule = self._rule(repository.name(str(url)), repository, url.host, url.path, preset)
        for own in map(rule_url, repository.urls):
            self._hops[rule].add(own, preset.root(own.path), True)
        for shape in preset.shapes:
            path = preset.root(url.path) if shape.beside else url.path
            start = len(path) if repository.preset else 0
            self._entries.add(url, path, _shape_entry(rule, shape, start))
        if preset.chatter:
            self._chatter.add(url, url.path, (re.compile(preset.chatter), len(url.path)))

    def _add_allow(self, allow: Allow) -> None:
        methods = frozenset(allow.allowed_methods)
        if not allow.urls:
            endpoint = rule_endpoint(allow.target)
            if self._endpoints[endpoint] is _ALLOWED:
                rule = self._rule(allow.name, allow, endpoint[0], "")
                self._endpoints[endpoint] = Decision(True, rule=rule)
            return
        url = rule_url(allow.target)
        decision = Decision(True, rule=self._rule(allow.name, allow, url.host, url.path))
        if allow.url:
            self._entries.add(url, url.path, _Entry(decision, methods, frozenset(allow.query)))
        else:
            refs = _Entry(decision, _READ, query=re.compile("service=git-upload-pack"))
            pack = _Entry(decision, frozenset({"POST"}))
            self._entries.add(url, f"{url.path.rstrip('/')}/info/refs", refs)
            self._entries.add(url, f"{url.path.rstrip('/')}/git-upload-pack", pack)


def is_push(url: Url) -> bool:
    return url.path.endswith("/git-receive-pack") or url.query == "service=git-receive-pack"


def _shape_entry(rule: Rule, shape: Shape, start: int) -> _Entry:
    return _Entry(
        Decision(True, rule=rule, package=shape.package, accepts=shape.accepts),
        _READ,
        query=re.compile(f"(?:{shape.query})?"),
        path=re.compile(shape.path),
        start=start,
    )
