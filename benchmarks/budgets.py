"""How much of the default budget large real installs use.

The host's own apt, pip and npm first copy the packages into FOLDER. The installs then run in
sandboxes, against those copies, in a network namespace with only loopback.
"""

import argparse
import base64
import json
import re
import subprocess
from collections import defaultdict
from pathlib import Path

from benchmarks.common import workplace
from miraged.policy.model import DEFAULT_BUDGET
from tests.support.instance import Instance
from tests.support.upstream import Reply, Upstream

APT, PIP, NPM = "lintian devscripts", "jupyter", "react-scripts"
_FRESH_APT = "-o Dir::State::status=/dev/null -o Dir::Cache=$PWD -o Dir::Cache::archives=$PWD"
_DOWNLOAD = f"install -dqqy --no-install-recommends {APT}"
_NPM_INSTALL = f"npm install --prefix . --ignore-scripts --no-audit --no-update-notifier {NPM}"

COPY = {
    "apt": f"apt-get {_FRESH_APT} {_DOWNLOAD} && apt-ftparchive packages . >Packages",
    "pypi": f"/usr/bin/python3 -m pip download -q {PIP}",
    "npm": f"{_NPM_INSTALL} --cache . && rm -r node_modules",
}
INSTALL = {
    "apt": "mkdir -p e/apt.conf.d lists/partial; "
    'echo "deb [trusted=yes] $URL/ ./" >e/sources.list;'
    f'get="apt-get -o Dir::Etc=$PWD/e -o Dir::State=$PWD -o APT::Sandbox::User=root {_FRESH_APT}"; '
    f"$get -qq update && $get {_DOWNLOAD}",
    "pypi": f"python3 -m pip install -q --no-compile --target site {PIP}",
    "npm": _NPM_INSTALL,
}


def apt_routes(folder: Path, _: str) -> dict[str, bytes]:
    """apt escapes a name in the URL, and the gate may spell the escape another way."""
    index, routes = (folder / "Packages").read_text(), {}
    for number, path in enumerate(folder.glob("*.deb")):
        name = re.sub(r"[^\w.-]", "", path.name)
        index = index.replace(f"./{path.name}\n", f"pool/{number}/{name}\n")
        routes[f"/pool/{number}/{name}"] = path.read_bytes()
    return routes | {"/Packages": index.encode()}


def pypi_routes(folder: Path, _: str) -> dict[str, bytes]:
    routes: dict[str, bytes] = defaultdict(bytes)
    for path in folder.glob("*.whl"):
        project = re.sub("[_.]", "-", path.name.split("-")[0].lower())
        routes[f"/simple/{project}/"] += f'<a href="/packages/{path.name}">x</a>'.encode()
        routes[f"/packages/{path.name}"] = path.read_bytes()
    return routes


def npm_routes(folder: Path, url: str) -> dict[str, bytes]:
    """From npm's own cache, with each tarball's address changed to the mirror's."""
    routes, cache = {}, folder / "_cacache"
    registry = subprocess.check_output(["npm", "config", "get", "registry"], text=True).strip()
    for index in filter(Path.is_file, (cache / "index-v5").rglob("*")):
        entry = json.loads(index.read_text().split("\t")[-1])
        kind, _, digest = entry["integrity"].split()[0].partition("-")
        name = base64.b64decode(digest).hex()
        body = (cache / "content-v2" / kind / name[:2] / name[2:4] / name[4:]).read_bytes()
        path = entry["metadata"]["url"].removeprefix(registry).replace("%2f", "%2F")
        if not path.endswith(".tgz"):
            body = body.replace(registry.encode(), f"{url}/".encode())
        routes[f"/{path}"] = body
    return routes


ROUTES = {"apt": apt_routes, "pypi": pypi_routes, "npm": npm_routes}


def install(miraged: Instance, preset: str, folder: Path) -> None:
    with Upstream() as mirror:
        for path, body in ROUTES[preset](folder, mirror.url).items():
            kind = {"Content-Type": "text/html"} if path.endswith("/") else {}
            mirror.routes[path] = Reply(body, headers=kind)
        url = f"{mirror.url}/simple/" if preset == "pypi" else mirror.url
        policy = {"repositories": [{"preset": preset, "url": url}], "hosts": mirror.hosts}
        run = miraged.run(INSTALL[preset], "-e", f"URL={url}", policy=policy, timeout=1200)
    assert run.code == 0, run.stdout + run.stderr
    total = run.events[-1]["information"]["total"]
    packages = sum(path.endswith((".deb", ".whl", ".tgz")) for path in set(mirror.targets))
    asked = f"{packages} packages in {len(mirror.targets)} requests"
    print(f"{preset}: {asked} used {total} bytes, {total / DEFAULT_BUDGET:.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--only", choices=COPY)
    args = parser.parse_args()
    folders = {name: args.folder / name for name in COPY if args.only in (None, name)}
    for name, folder in folders.items():
        if not folder.exists():
            (draft := folder.with_suffix(".part")).mkdir(parents=True, exist_ok=True)
            subprocess.run(COPY[name], shell=True, cwd=draft, check=True)
            draft.rename(folder)
    with workplace() as state:
        miraged = Instance(state).start()
        try:
            for name, folder in folders.items():
                install(miraged, name, folder)
        finally:
            miraged.close()


if __name__ == "__main__":
    main()
