"""Asks the host's own clients which mirrors they are set to use, built-in defaults included."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from miraged.errors import MiragedError, describe
from miraged.policy.model import Repository
from miraged.policy.normal import is_address
from miraged.policy.targets import rule_url

TIMEOUT = 20  # Seconds, for each question.
MAX_CONFIG = 1 << 16

_ASK_PIP = """
import json
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI
options, _ = create_command("download").parse_args([])
urls = [] if options.no_index else [options.index_url, *options.extra_index_urls]
if PyPI.simple_url in [url.rstrip("/") for url in urls]:
    urls.append(f"https://{PyPI.file_storage_domain}/packages/")
print(json.dumps(urls))
"""
_ASK_HUB = """
import json
from huggingface_hub import constants
print(json.dumps([constants.ENDPOINT, *sorted(getattr(constants, "HF_URL_HOSTS", ()))]))
"""


class Mirrors(msgspec.Struct):
    urls: list[str]
    redirects: list[str] = []


def _run(*command: str, **variables: str) -> subprocess.CompletedProcess[str]:
    # Not in the current folder: it may be a workspace, where an agent has left an .npmrc.
    return subprocess.run(
        command,
        cwd="/",
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        check=False,
    )


def _ask(*command: str, **variables: str) -> str:
    result = _run(*command, **variables)
    if result.returncode:
        last_line = result.stderr.strip().rpartition("\n")[2]
        raise ValueError(f"{command[0]} failed: {last_line}")
    return result.stdout


def _ask_python(program: str) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(_ask("python3", "-c", program))
    return json.loads(_ask(sys.executable, "-c", program))


def _apt() -> Mirrors:
    # With no lists to read, apt answers from its sources alone, and far sooner.
    unread = ("Cache::pkgcache=", "Cache::srcpkgcache=", "State::lists=/dev", "State::status=")
    options = [f"-oDir::{option}" for option in unread]
    answer = _ask("apt-get", "indextargets", "--no-release-info", "--format=$(REPO_URI)", *options)
    urls = []
    for url in answer.split():
        if url.startswith("mirror+file:"):
            listed = Path(url.removeprefix("mirror+file:")).read_text()
            urls += re.findall(r"(?m)^https?://\S+", listed)
        else:
            urls.append(url)
    return Mirrors(urls)


def _pypi() -> Mirrors:
    return Mirrors(_ask_python(_ASK_PIP))


def _npm() -> Mirrors:
    config = json.loads(_ask("npm", "config", "list", "--json"))
    scoped = [url for key, url in config.items() if key.endswith(":registry")]
    return Mirrors([config["registry"], *scoped])


def _cargo_default() -> str:
    """cargo has no setting to read this from, but logs it as it fails to reach it."""
    import tempfile

    with tempfile.TemporaryDirectory() as home:
        unusable = {"CARGO_HTTP_PROXY": "none://none", "no_proxy": "", "NO_PROXY": ""}
        settings = {"CARGO_HOME": home, "CARGO_NET_RETRY": "0", "CARGO_LOG": "debug"}
        result = _run("cargo", "search", "a", **settings, **unusable)
    if match := re.search(r"(https://\S+/)config\.json", result.stderr):
        return f"sparse+{match[1]}"
    raise ValueError("cargo names no sparse index")


def _cargo_indexes() -> list[str]:
    import tomllib

    home = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo")
    file = next((home / name for name in ("config", "config.toml") if (home / name).exists()), None)
    config = tomllib.loads(file.read_text()) if file else {}
    sources, registries = config.get("source", {}), config.get("registries", {})
    name = "crates-io"
    for _ in sources:
        name = sources.get(name, {}).get("replace-with", name)
    main = _cargo_default() if name == "crates-io" else sources.get(name, {}).get("registry", "")
    indexes = [main, *(registry.get("index", "") for registry in registries.values())]
    return [url.removeprefix("sparse+") for url in indexes if url.startswith("sparse+")]


def _crates() -> Mirrors:
    """Only the index knows where its crates are, so this reads one file from each."""
    from http.client import HTTPException
    from urllib.request import urlopen

    urls = []
    for index in _on_the_web(_cargo_indexes()):
        try:
            with urlopen(f"{index.removesuffix('/')}/config.json", timeout=TIMEOUT) as reply:
                template = msgspec.json.decode(reply.read(MAX_CONFIG), type=_CargoConfig).dl
        except (OSError, HTTPException, msgspec.DecodeError) as error:
            raise ValueError(f"the config.json of {index} is unreadable: {error}") from None
        files = rule_url(re.sub(r"[^/]*\{.*", "", template))
        # An address in a rule is thereby pinned, and that is for the operator to do.
        if files.host != rule_url(index).host and (is_address(files.host) or "*" in files.host):
            raise ValueError(f"{index} keeps its crates at {files.host}, which is not a name")
        urls += [index, str(files)]
    return Mirrors(urls)


class _CargoConfig(msgspec.Struct):
    dl: str


def _go() -> Mirrors:
    return Mirrors(re.split("[,|]", _ask("go", "env", "GOPROXY", GOTOOLCHAIN="local").strip()))


def _conda() -> Mirrors:
    client = next(filter(shutil.which, ("conda", "mamba", "micromamba")), "conda")
    channels = json.loads(_ask(client, "info", "--json"))["channels"]
    return Mirrors([url.removesuffix("/").rpartition("/")[0] for url in channels])


def _huggingface() -> Mirrors:
    """Large files are a redirect away, below the domains that the client knows as the hub's."""
    if endpoint := os.environ.get("HF_ENDPOINT"):
        return Mirrors([endpoint])
    endpoint, *domains = _ask_python(_ASK_HUB)
    return Mirrors([endpoint], [f"https://*.{domain}/" for domain in domains])


_FINDERS: dict[str, Callable[[], Mirrors]] = {
    "apt": _apt,
    "pypi": _pypi,
    "npm": _npm,
    "crates": _crates,
    "go": _go,
    "conda": _conda,
    "huggingface": _huggingface,
}


def _on_the_web(urls: list[str]) -> list[str]:
    """Leaves out folders and the like. A secret must reach neither the bundle nor a message."""
    urls = [url for url in urls if url.startswith(("http://", "https://"))]
    if any(re.match(r"[^/]*//[^/]*(@|/t/[^/]+/)", url) for url in urls):
        raise ValueError("a mirror's address holds a secret, which belongs under `credentials`")
    return urls


def resolve_all(repositories: list[Repository]) -> list[Repository]:
    """Some clients take a quarter of a second to answer, so all are asked at once."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(resolve, repositories))


def resolve(repository: Repository) -> Repository:
    if repository.url is not None:
        return repository
    try:
        mirrors = _FINDERS[repository.preset]()
        if not (urls := _on_the_web(mirrors.urls)):
            raise ValueError("the client is set to use no HTTP mirror")
        redirects = repository.redirects + mirrors.redirects
        return Repository(
            preset=repository.preset, url=urls, upload=repository.upload, redirects=redirects
        )
    except subprocess.TimeoutExpired as error:
        cause = f"{error.cmd[0]} did not answer in {TIMEOUT} s"
    except KeyError as error:
        cause = f"the client's answer has no {error}"
    except (OSError, ValueError) as error:
        cause = describe(error)
    raise MiragedError(
        f"cannot find this host's {repository.preset} mirror ({cause}). "
        f"Name it: {{preset: {repository.preset}, url: ...}}"
    )
