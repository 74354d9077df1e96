"""From a policy's file to the resolved policy that is enforced and goes into the bundle."""

import re
from pathlib import Path

import msgspec

from miraged.errors import MiragedError
from miraged.paths import shipped
from miraged.policy.model import Policy
from miraged.policy.targets import rule_url


def shipped_names() -> list[str]:
    return sorted(path.stem for path in shipped("policies").glob("*.yaml"))


def _locate(name: str) -> Path:
    """A shipped name wins over a file, which an agent may have left in the current folder."""
    if name in shipped_names():
        return shipped("policies") / f"{name}.yaml"
    if not name or not Path(name).exists():
        raise MiragedError(
            f"the policy {name!r} is neither a file nor one of {', '.join(shipped_names())}"
        )
    return Path(name)


def file_of(name: str | None) -> str:
    """Empty for a shipped policy, which does not change."""
    return "" if name is None or name in shipped_names() else str(Path(name).resolve())


def read(name: str) -> Policy:
    """The policy as written, but with the paths of secrets taken from its own folder."""
    from miraged import yamlfile

    path = _locate(name)
    policy = yamlfile.load(path, Policy)
    for credentials in policy.credentials:
        if credentials.file.startswith("~/"):
            credentials.file = str(Path.home() / credentials.file[2:])
        credentials.file = str(path.parent.absolute() / credentials.file)
    return policy


def resolved(policy: Policy) -> Policy:
    """Gives each preset with no `url` the mirrors that this host uses."""
    if all(repository.url is not None for repository in policy.repositories):
        return policy
    from miraged.policy.mirrors import resolve_all

    repositories = resolve_all(policy.repositories)
    try:
        return Policy(**{**msgspec.structs.asdict(policy), "repositories": repositories})
    except ValueError as error:  # A mirror clashes with another rule.
        raise MiragedError(str(error)) from None


def load(name: str | None) -> Policy:
    """Takes a path, the name of a shipped policy, or None for no network."""
    return Policy(version=1) if name is None else resolved(read(name))


def environment(policy: Policy) -> dict[str, str]:
    """Points a sandbox's clients at the policy's mirrors: they do not see the host's settings."""

    def urls(preset: str) -> list[str]:
        found = [url for r in policy.repositories if r.preset == preset for url in r.urls]
        return [url for url in dict.fromkeys(found) if "://*." not in url]

    variables = {}
    if pypi := urls("pypi"):
        extra = " ".join(url for url in pypi[1:] if re.search(r"/\+?simple/$", url))
        plain = " ".join(rule_url(url).authority for url in pypi if url.startswith("http:"))
        variables["PIP_INDEX_URL"] = variables["UV_DEFAULT_INDEX"] = pypi[0]
        variables |= {"PIP_EXTRA_INDEX_URL": extra, "UV_INDEX": extra, "PIP_TRUSTED_HOST": plain}
    if npm := urls("npm"):
        variables["npm_config_registry"] = npm[0]
    if go := urls("go"):
        # The preset leaves the checksum database out, since a look-up there is a relay.
        variables |= {"GOPROXY": ",".join(go), "GOSUMDB": "off"}
    if conda := urls("conda"):
        variables["CONDA_CHANNELS"] = ",".join(url.removesuffix("/") for url in conda)
    if hub := urls("huggingface"):
        variables |= {"HF_ENDPOINT": hub[0].removesuffix("/"), "HF_HUB_DISABLE_XET": "1"}
    return {name: value for name, value in variables.items() if value}
