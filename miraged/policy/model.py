"""The policy's schema. A struct that exists is valid, and its names and URLs are in normal form."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from miraged.errors import MiragedError
from miraged.policy import normal
from miraged.policy.addresses import is_private
from miraged.policy.presets import PresetName
from miraged.policy.targets import pins_of, rule_endpoint, rule_range, rule_url, rule_urls
from miraged.schema import InvalidError, Port, Size, at

DEFAULT_UPLOAD = 1 << 30
DEFAULT_BUDGET = 16_000
READ_METHODS = ("GET", "HEAD")

Response = Literal["record", "freeze", "kill"]
Kind = Literal["url", "git", "tunnel", "tcp", "cidr"]

_KINDS: dict[Kind, set[str]] = {
    "url": {"methods", "query", "credentials", "redirects"},
    "git": {"credentials", "redirects"},
    "tunnel": set(),
    "tcp": set(),
    "cidr": {"ports"},
}
_GATE_HEADERS = {"host", "connection", "content-length", "transfer-encoding", "upgrade"}


def _require(pattern: str, value: str, what: str) -> None:
    if not re.fullmatch(pattern, value):
        raise ValueError(f"{value!r} is not {what}")


class _Part(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Credentials(_Part, kw_only=True):
    file: str
    header: str = "authorization"
    scheme: Literal["", "basic", "bearer"] = ""
    username: str = ""
    env: str = ""  # Set to a placeholder in the sandbox, for clients that insist on a key.

    def __post_init__(self) -> None:
        self.header = self.header.lower()
        with at("file"):
            if not self.file or not self.file.isprintable():
                raise ValueError("give the path of the file that holds the secret")
        with at("header"):
            _require("[a-z0-9_-]{1,64}", self.header, "a header's name of up to 64 characters")
            if self.header in _GATE_HEADERS:
                raise ValueError(f"the gate writes {self.header} itself")
        with at("username"):
            if bool(self.username) != (self.scheme == "basic"):
                raise ValueError("`scheme: basic` and `username` go together")
            _require(r"[^:\x00-\x1f]*", self.username, "a user name")
        with at("env"):
            _require("([A-Za-z_][A-Za-z0-9_]*)?", self.env, "a variable's name")


class Repository(_Part, kw_only=True):
    preset: PresetName = ""
    url: list[str] | None = None  # None until `loading` has found the host's mirrors.
    upload: Size = DEFAULT_UPLOAD
    budget: Size = DEFAULT_BUDGET
    credentials: Credentials | None = None
    redirects: list[str] = []

    def __post_init__(self) -> None:
        if self.url is not None:
            self.url = rule_urls("url", self.url, folder=bool(self.preset))
        elif not self.preset:
            raise InvalidError("a repository needs a `preset`, a `url` or both")
        elif self.credentials:
            raise InvalidError("credentials need a `url` to say where they go", "credentials")
        self.redirects = rule_urls("redirects", self.redirects)

    @property
    def urls(self) -> list[str]:
        return self.url or []

    def name(self, url: str) -> str:
        """What records call the rule, at one of its URLs."""
        return f"{self.preset or 'repository'} {url}"


class Allow(_Part, kw_only=True):
    """Exactly one of `url`, `git`, `tunnel`, `tcp` and `cidr` is set."""

    url: str = ""
    git: str = ""
    tunnel: str = ""
    tcp: str = ""
    cidr: str = ""  # The kernel alone enforces it: the gate never sees this traffic.
    ports: list[Port] | None = None
    methods: list[str] | None = None  # None stands for READ_METHODS.
    query: list[str] = []
    upload: Size = DEFAULT_UPLOAD
    budget: Size | None = None  # None stands for the default under a wildcard, and else for none.
    credentials: Credentials | None = None
    redirects: list[str] = []

    def __post_init__(self) -> None:
        if sum(bool(getattr(self, kind)) for kind in _KINDS) != 1:
            raise InvalidError(
                "a rule takes exactly one of `url`, `git`, `tunnel`, `tcp` and `cidr`"
            )
        for key in sorted((_KINDS["url"] | _KINDS["cidr"]) - _KINDS[self.kind]):
            value = getattr(self, key)
            if value or (key in ("methods", "ports") and value is not None):
                raise InvalidError(f"a `{self.kind}` rule takes no `{key}`", key)
        if self.cidr and self.ports is None:
            raise InvalidError("list the `ports` that may be reached there", "cidr")
        if self.cidr and self.upload != DEFAULT_UPLOAD:
            raise InvalidError("a `cidr` rule passes no gate, so it takes no `upload`", "upload")
        if self.budget is not None and not (self.urls or self.target.startswith("*.")):
            problem = f"the gate reads nothing that the agent chooses under this `{self.kind}` rule"
            raise InvalidError(f"{problem}, so it takes no `budget`", "budget")
        if self.ports:
            self.ports = sorted(set(self.ports))
        with at(self.kind):
            setattr(self, self.kind, self._normal_target())
        if self.methods:
            self.methods = list(dict.fromkeys(method.upper() for method in self.methods))
        for method in self.methods or ():
            with at("methods"):
                _require("[A-Z][A-Z-]{0,31}", method, "a method of up to 32 letters")
                if method in ("CONNECT", "TRACE"):
                    raise ValueError(f"{method} is never forwarded")
        for key in self.query:
            with at("query"):
                _require(r"[\w.~!$'()*+,:@%/?\[\]-]+", key, "a query key as a URL spells it")
        self.redirects = rule_urls("redirects", self.redirects)

    def _normal_target(self) -> str:
        if self.url:
            return str(rule_url(self.url))
        if self.git:
            return str(rule_url(self.git)).removesuffix("/")
        if self.cidr:
            return rule_range(self.cidr)
        host, port = rule_endpoint(self.target)
        if self.tunnel and normal.is_address(host):
            raise ValueError("TLS sends no server name for an address: use a name, or a `tcp` rule")
        return normal.endpoint(host, port)

    @property
    def kind(self) -> Kind:
        return next(kind for kind in _KINDS if getattr(self, kind))

    @property
    def allowed_methods(self) -> list[str]:
        return sorted(READ_METHODS if self.methods is None else self.methods)

    @property
    def name(self) -> str:
        """What records call the rule."""
        if self.cidr:
            return f"cidr {self.cidr} ports {','.join(map(str, self.ports or ())) or 'none'}"
        return f"{','.join(self.allowed_methods) if self.url else self.kind} {self.target}"

    @property
    def target(self) -> str:
        return self.url or self.git or self.tunnel or self.tcp or self.cidr

    @property
    def urls(self) -> list[str]:
        return [self.target] if self.url or self.git else []


class ProxyCommand(_Part, kw_only=True):
    command: list[str]
    port: Port

    def __post_init__(self) -> None:
        if not self.command or not re.fullmatch(r"\S+", self.command[0]):
            raise InvalidError("write the program and its arguments as a list", "command")
        if any("\0" in argument for argument in self.command):
            raise InvalidError("an argument cannot hold a NUL", "command")


class Respond(_Part, kw_only=True, omit_defaults=False):
    critical: Response = "freeze"
    warning: Response = "record"
    statistical: Response = "record"


class Limits(_Part, kw_only=True):
    """None leaves a limit to the host's default."""

    memory: Size | None = None
    cpus: Annotated[float, msgspec.Meta(ge=0.01, le=1 << 16)] | None = None
    pids: Annotated[int, msgspec.Meta(ge=1, le=1 << 22)] | None = None
    disk: Size | None = None
    cores: Annotated[int, msgspec.Meta(ge=1, le=1 << 16)] | None = None

    def __post_init__(self) -> None:
        for key in ("memory", "disk"):
            if getattr(self, key) == 0:
                raise InvalidError("it must be more than 0", key)


class Policy(_Part, kw_only=True, omit_defaults=False):
    version: Literal[1]
    mode: Literal["enforce", "audit"] = "enforce"
    repositories: list[Repository] = []
    proxy: Literal["apt-cacher-ng", "none"] | ProxyCommand = "apt-cacher-ng"
    group: str = ""
    allow: list[Allow] = []
    inbound: list[Port] = []
    quiet: list[str] = []
    hosts: dict[str, str] = {}  # A name or wildcard, to an address or (with a slash) a range.
    limits: Limits = msgspec.field(default_factory=Limits)
    respond: Respond = msgspec.field(default_factory=Respond)

    def __post_init__(self) -> None:
        with at("group"):
            what = "a name like team-a, of up to 63 characters"
            _require("([A-Za-z0-9][A-Za-z0-9_.-]{0,62})?", self.group, what)
            if self.group and self.proxy == "none":
                raise ValueError("a group shares a proxy, and this policy has none")
        for index, name in enumerate(self.quiet):
            with at("quiet", index):
                self.quiet[index] = normal.parse_host(name.encode(), wildcard=True)
        self.hosts = pins_of(self.hosts)
        self.inbound = sorted(set(self.inbound))
        kinds: dict[tuple[str, int], str] = {}
        for where, rule in self._rules():
            with at(*where, "credentials"):
                self._check_credentials(rule)
            for host, port, kind in _uses(rule):
                if kinds.setdefault((host, port), kind) != kind:
                    raise InvalidError(
                        f"{normal.endpoint(host, port)} has both {kinds[host, port]} and {kind} "
                        "rules, and the wider would void the narrower: keep one kind",
                        *where,
                    )

    def _rules(self) -> Iterator[tuple[tuple[str, int], Repository | Allow]]:
        yield from ((("repositories", n), rule) for n, rule in enumerate(self.repositories))
        yield from ((("allow", n), rule) for n, rule in enumerate(self.allow))

    def _check_credentials(self, rule: Repository | Allow) -> None:
        for url in map(rule_url, rule.urls if rule.credentials else ()):
            if url.host.startswith("*."):
                raise ValueError("under a wildcard the agent would choose who gets the secret")
            local = url.host in self.hosts or (normal.is_address(url.host) and is_private(url.host))
            if url.scheme == "http" and not local:
                raise ValueError(
                    f"the secret would cross the network in the clear: use https, or pin "
                    f"{url.host} under `hosts`"
                )

    @property
    def credentials(self) -> list[Credentials]:
        return [rule.credentials for _, rule in self._rules() if rule.credentials]

    @property
    def direct(self) -> list[tuple[str, int]]:
        """Each range and port of the `cidr` rules."""
        return [(rule.cidr, port) for rule in self.allow for port in rule.ports or ()]

    def endpoints(self, redirects: bool = False) -> list[tuple[str, int]]:
        """Each host and port that a rule names."""
        found = [(host, port) for _, rule in self._rules() for host, port, _ in _uses(rule)]
        hops = [rule_url(url) for _, rule in self._rules() if redirects for url in rule.redirects]
        return list(dict.fromkeys(found + [(url.host, url.port) for url in hops]))


def _uses(rule: Repository | Allow) -> list[tuple[str, int, str]]:
    if isinstance(rule, Allow) and (rule.tunnel or rule.tcp):
        return [(*rule_endpoint(rule.target), rule.kind)]
    return [(url.host, url.port, "url") for url in map(rule_url, rule.urls)]


def encode(policy: Policy) -> bytes:
    """The bundle's policy file: the same bytes for the same policy, and itself a policy."""
    return msgspec.json.format(msgspec.json.encode(policy), indent=2) + b"\n"


def decode(data: bytes) -> Policy:
    """Reads what `encode` wrote of a loaded policy, and checks it all again."""
    try:
        policy = msgspec.json.decode(data, type=Policy)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise MiragedError(f"the policy is invalid: {error}") from None
    if any(repository.url is None for repository in policy.repositories):
        raise MiragedError("the policy is invalid: a preset's mirrors were never looked up")
    if any(not credentials.file.startswith("/") for credentials in policy.credentials):
        raise MiragedError("the policy is invalid: the path of a secret is relative")
    return policy
