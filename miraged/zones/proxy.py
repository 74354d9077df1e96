"""What runs in a proxy zone, and what it sees."""

import os
from pathlib import Path
from typing import NamedTuple

from miraged.addresses import GATE_URL
from miraged.errors import MiragedError
from miraged.evidence.records import Mount
from miraged.policy.model import ProxyCommand
from miraged.zones.messages import Root

APT_CACHER = "/usr/sbin/apt-cacher-ng"
CACHE = "/var/cache/proxy"

_APT_CACHER_PORT = 3142
# No Remap, ReportPage or LocalDirs; no redirects, ranges, retries or tunnels of its own.
# It must outwait the gate, which bears with a silent upstream or workload for an hour.
_APT_CACHER_SETTINGS = f"""\
ForeGround: 1
Port: {_APT_CACHER_PORT}
CacheDir: {CACHE}
LogDir:
SupportDir:
SocketPath:
Proxy: {GATE_URL}
RedirMax: 0
VfileUseRangeOps: -1
FreshIndexMaxAge: 0
DlMaxRetries: 1
ReuseConnections: 0
NetworkTimeout: 7200
ReserveSpace: 0
UseWrap: 0
ForwardBtsSoap: 0
PassThroughPattern: ^$
"""


class Proxy(NamedTuple):
    root: Root
    argv: list[str]
    port: int


def require_apt_cacher() -> None:
    if not os.access(APT_CACHER, os.X_OK):
        raise MiragedError(
            "apt-cacher-ng is missing: `make setup` installs it with its stock service off. "
            "Or set `proxy: none` in the policy"
        )


def named_files(command: ProxyCommand) -> list[Mount]:
    """Each file of the host's that the command names, such as its configuration."""
    paths = dict.fromkeys(word for word in command.command if word.startswith("/"))
    return [
        Mount(os.path.realpath(path), path, writable=False)
        for path in paths
        if os.path.isfile(path) and not Path(path).parent.resolve().is_relative_to("/usr")
    ]


def describe(choice: ProxyCommand | str, cache: Path) -> Proxy:
    root = Root(
        user="proxy",
        mounts=[Mount(str(cache.resolve()), CACHE, writable=True)],
        # apt-cacher-ng looks up even a numeric address. Nothing listens here, so it fails at once.
        files={"/etc/resolv.conf": b"nameserver 127.0.0.1\n"},
    )
    if isinstance(choice, ProxyCommand):
        root.mounts += named_files(choice)
        return Proxy(root, choice.command, choice.port)
    root.files["/etc/apt-cacher-ng/acng.conf"] = _APT_CACHER_SETTINGS.encode()
    return Proxy(root, [APT_CACHER, "-c", "/etc/apt-cacher-ng"], _APT_CACHER_PORT)
