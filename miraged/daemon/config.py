"""The daemon's settings."""

import os
import re
import ssl
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path, PurePosixPath
from typing import Annotated

import msgspec

from miraged.detect.settings import DetectionSettings
from miraged.errors import MiragedError
from miraged.evidence.records import SEVERITIES, Severity
from miraged.evidence.settings import (
    DENIALS_A_SECOND,
    RetentionSettings,
    TpmSettings,
    WitnessSettings,
)
from miraged.fleet.settings import BrokerSettings
from miraged.policy import normal
from miraged.schema import Size, at, parse_listen_address

DEFAULT_PATH = Path("/etc/miraged/config.yaml")
RELOADABLE = ("watch", "observe", "cache_size", "log_size", "denial_rate", "webhook", "retention")


class Webhook(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    url: str
    token_file: str = ""
    severity: Severity = "warning"  # The least that is sent.

    def __post_init__(self) -> None:
        with at("url"):
            normal.parse_url(self.url.encode())

    def wants(self, severity: Severity) -> bool:
        return SEVERITIES.index(severity) >= SEVERITIES.index(self.severity)

    def token(self) -> str:
        if not self.token_file:
            return ""
        token = Path(self.token_file).read_text("utf-8-sig", "replace").strip()
        if not re.fullmatch("[ -~]*", token):  # Or http.client's refusal would quote it.
            raise ValueError(f"{self.token_file} does not hold a token, in ASCII on one line")
        return token


def _cgroups(key: str, names: list[str]) -> list[str]:
    """As /proc/PID/cgroup spells them."""
    paths = [PurePosixPath("/", name.lstrip("/")) for name in names]
    for index, path in enumerate(paths):
        with at(key, index):
            if path.is_relative_to("/sys/fs/cgroup"):
                raise ValueError("name the cgroup as /proc/PID/cgroup does, without /sys/fs/cgroup")
            if ".." in path.parts or not str(path).isprintable() or len(path.parts) < 2:
                raise ValueError(f"{names[index]!r} is not a cgroup below the root")
            if key == "watch" and (path.parts[1] == "miraged" or "*" in str(path)):
                raise ValueError("name one cgroup, with no *, that is not miraged's own")
    return list(map(str, paths))


class Config(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    origin: str | None = None
    extra_roots: list[str] = []
    outbound_proxy: str = ""
    cache_size: Size = 10 << 30
    log_size: Size = 4 << 30
    denial_rate: Annotated[int, msgspec.Meta(ge=1, le=10**9)] = DENIALS_A_SECOND
    metrics: str = ""
    watch: list[str] = []
    observe: list[str] = []
    webhook: Webhook | None = None
    witnesses: WitnessSettings = msgspec.field(default_factory=WitnessSettings)
    tpm: TpmSettings | None = None
    retention: RetentionSettings = msgspec.field(default_factory=RetentionSettings)
    fleet: BrokerSettings | None = None
    detection: DetectionSettings = msgspec.field(default_factory=DetectionSettings)

    def __post_init__(self) -> None:
        with at("outbound_proxy"):
            if self.outbound_proxy and not self.outbound_proxy.startswith("http://"):
                raise ValueError("give an http:// URL")
            _ = self.outbound
        self.watch = _cgroups("watch", self.watch)
        self.observe = _cgroups("observe", self.observe)
        with at("metrics"):
            _ = self.metrics_address

    @property
    def metrics_address(self) -> tuple[str, int] | None:
        """Never a name or a chance port, since the gate is kept from it by a rule in the kernel."""
        if not self.metrics:
            return None
        host, port = parse_listen_address(self.metrics)
        with suppress(ValueError):
            if port:
                return str(ip_address("127.0.0.1" if host == "localhost" else host)), port
        raise ValueError(f"{self.metrics!r} is not a fixed ADDR:PORT, such as 127.0.0.1:9477")

    @property
    def outbound(self) -> normal.Url | None:
        """The outbound proxy's address, without any user name and password."""
        address = self.outbound_proxy.removeprefix("http://").rpartition("@")[2]
        return normal.parse_url(f"http://{address}".encode()) if address else None


def load(state_dir: Path, given: str | None = None, metrics: str | None = None) -> Config:
    """The file that is named, or else the first that exists of the instance's and the host's."""
    named = given or os.environ.get("MIRAGED_CONFIG")
    found = filter(Path.exists, (state_dir / "config.yaml", DEFAULT_PATH))
    path = Path(named) if named else next(found, None)
    config = Config()
    if path:
        from miraged import yamlfile

        config = yamlfile.load(path, Config)
    folder = path.absolute().parent if path else Path()
    config.extra_roots = [_checked_roots(folder / root) for root in config.extra_roots]
    if config.fleet:
        config.fleet.relative_to(str(folder))
    if config.webhook and config.webhook.token_file:
        config.webhook.token_file = str(folder / config.webhook.token_file)
        try:
            config.webhook.token()
        except ValueError as error:
            raise MiragedError(str(error)) from None
    try:
        return msgspec.structs.replace(config, metrics=metrics) if metrics else config
    except ValueError as error:
        raise MiragedError(f"--metrics: {error}") from None


def _checked_roots(path: Path) -> str:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(
            cadata=path.read_text("ascii", "ignore")
        )
    except (ssl.SSLError, ValueError):
        raise MiragedError(f"extra_roots: {path} holds no certificate in PEM") from None
    return str(path)
