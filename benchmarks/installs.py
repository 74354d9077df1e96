"""apt, pip and npm installs in a sandbox and outside one, from mirrors on loopback."""

import base64
import hashlib
import io
import json
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.budgets import pypi_routes
from miraged.demo import mirror
from tests.support.machine import DEMO_DATA
from tests.support.upstream import Reply, Upstream

NODE_MODULES = DEMO_DATA.parent / "peers/node_modules"

_APT = """
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq && apt-get install -qqy --no-install-recommends {}
"""
_PIP = "python3 -m pip install -q --disable-pip-version-check --target site {}"
_NPM = "npm install --prefix . --ignore-scripts --no-audit --no-fund --no-update-notifier {}"
# The same throwaway overlay that a sandbox gets, and nothing else.
_IN_OVERLAY = f"""
d=$PWD && mkdir upper work root && cd root &&
mount -t overlay -o lowerdir={DEMO_DATA}/root,upperdir=$d/upper,workdir=$d/work,volatile none . &&
cd $d/root && mount --rbind /dev dev && mount -t proc none proc &&
echo 127.0.0.1 {mirror.HOST} > etc/hosts && chroot . sh -c "$0"
"""


class Install(NamedTuple):
    what: str
    script: str
    policy: dict | str
    flags: list[object]  # For `miraged run`.
    bare: list[str]  # Runs the script with no sandbox, in an empty folder.


def each(registry: Upstream) -> Iterator[Install]:
    """apt's mirror is the demo's. `registry` is given the others."""
    for what, names in ("jq, 3 packages", "jq"), ("git and curl", "git curl ca-certificates"):
        flags, bare = ["--rootfs", DEMO_DATA / "root"], ["unshare", "-m", "sh", "-c", _IN_OVERLAY]
        yield Install(f"apt installs {what}", _APT.format(names), mirror.policy(), flags, bare)

    for path, body in pypi_routes(DEMO_DATA.parent / "wheels", "").items():
        registry.routes[path] = Reply(body, headers={"Content-Type": "text/html"})
    for names in "jinja2", "numpy cryptography uvloop":
        script = _PIP.format(names)
        yield _from(registry, "pypi", "/simple/", "PIP_INDEX_URL", f"pip installs {names}", script)

    for manifest in [*NODE_MODULES.glob("*/package.json"), *NODE_MODULES.glob("@*/*/package.json")]:
        registry.routes |= _npm_routes(manifest)
    for what, name in ("commander", "commander"), ("srt", "@anthropic-ai/sandbox-runtime"):
        script = _NPM.format(name)
        yield _from(registry, "npm", "/", "NPM_CONFIG_REGISTRY", f"npm installs {what}", script)


def _from(
    registry: Upstream, preset: str, path: str, variable: str, what: str, script: str
) -> Install:
    """The registry is `localhost` to the bare client, since that name alone resolves here."""
    url = registry.url + path
    policy = {"repositories": [{"preset": preset, "url": url}], "hosts": registry.hosts}
    direct = url.replace(registry.host, "localhost")
    return Install(what, script, policy, [], ["env", f"{variable}={direct}", "sh", "-c"])


def _npm_routes(manifest: Path) -> dict[str, object]:
    """An installed package, packed again."""
    about = json.loads(manifest.read_bytes())
    name, version = about["name"], about["version"]
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=6) as archive:
        archive.add(manifest.parent, "package")
    path, digest = f"/{name}/-/package-{version}.tgz", hashlib.sha512(packed.getvalue()).digest()

    def page(request) -> bytes:
        tarball = f"http://{request.headers['host']}{path}"
        dist = {"tarball": tarball, "integrity": f"sha512-{base64.b64encode(digest).decode()}"}
        versions = {version: about | {"dist": dist}}
        listed = {"name": name, "dist-tags": {"latest": version}, "versions": versions}
        return json.dumps(listed).encode()

    spellings = {f"/{name.replace('/', slash)}" for slash in ("%2f", "%2F")}
    return {path: packed.getvalue(), **dict.fromkeys(spellings, page)}
