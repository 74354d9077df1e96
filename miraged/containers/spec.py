"""Reads which policy an OCI bundle asks for, and writes the configuration that runc is given."""

import json
import os
import re
from pathlib import Path

from miraged.containers import UNCONTAINABLE, profile, trust
from miraged.containers.profile import Json
from miraged.errors import MiragedError
from miraged.policy.model import Policy

POLICY_KEY, NAME_KEY = "miraged.policy", "miraged.name"
RESOLV_CONF = "/etc/resolv.conf"


def read(path: Path) -> Json:
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise MiragedError(f"{path} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise MiragedError(f"{path} is not an OCI configuration")
    return found


def settings(spec: Json, container: str) -> dict[str, str]:
    """Docker hands a runtime no labels, but keeps them beside the files that it mounts."""
    labels: dict[str, str] = {}
    for mount in spec.get("mounts") or []:
        beside = Path(mount.get("source", "")).parent / "config.v2.json"
        if beside.parent.parts[-2:] == ("containers", container) and beside.is_file():
            labels = read(beside).get("Config", {}).get("Labels") or {}
            break
    return {**labels, **(spec.get("annotations") or {})}


def policy_file(folder: Path, name: str | None) -> str | None:
    """Only from the operator's folder, since an image can carry labels and annotations too."""
    path = folder / f"{'default' if name is None else name}.yaml"
    if name is None:
        return str(path) if path.exists() else None
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII) or not path.exists():
        known = ", ".join(sorted(file.stem for file in folder.glob("*.yaml"))) or "none"
        raise MiragedError(f"{POLICY_KEY} is {name!r}, which is not a policy in {folder} ({known})")
    return str(path)


def check_capabilities(names: list[str]) -> None:
    if held := sorted({*UNCONTAINABLE.values()} & {name.upper() for name in names}):
        raise MiragedError(f"with {', '.join(held)}, a process could undo the containment")


def capabilities(process: Json) -> list[str]:
    return [name for names in (process.get("capabilities") or {}).values() for name in names or ()]


def is_powerless(process: Json) -> bool:
    """Whether root's files are closed to it for good."""
    permitted = (process.get("capabilities") or {}).get("permitted")
    uid = (process.get("user") or {}).get("uid")
    return bool(uid and process.get("noNewPrivileges") and not permitted)


def variables(process: Json) -> dict[str, str]:
    return dict(item.partition("=")[::2] for item in process.get("env") or [])


def set_variables(process: Json, values: dict[str, str]) -> None:
    process["env"] = [f"{name}={value}" for name, value in (variables(process) | values).items()]


def unproxied(spec: Json, policy: Policy) -> str:
    """A client that sent these to the gate would be denied."""
    ranges = (re.sub(r"(?<=\.)(\d+)/32$|/128$", r"\1", network) for network, _ in policy.direct)
    hosts = ["localhost", "127.0.0.1", "::1", spec.get("hostname"), *ranges]
    return ",".join(dict.fromkeys(filter(None, hosts)))


def relocate(spec: Json, bundle: Path) -> None:
    """Makes the configuration mean the same from another folder."""
    spec["root"]["path"] = str(bundle / spec["root"]["path"])
    for mount in spec.get("mounts") or []:
        if mount.get("type") == "bind" or {"bind", "rbind"} & {*(mount.get("options") or ())}:
            mount["source"] = str(bundle / mount["source"])


def confine(spec: Json, resolv_conf: Path) -> bool:
    """Returns whether the container has a copy of the folder for local certificates."""
    linux = spec.setdefault("linux", {})
    linux["seccomp"] = profile.narrowed(linux.get("seccomp"))
    mounts = spec["mounts"] = spec.get("mounts") or []
    taken = [Path("/", os.path.normpath(mount["destination"])) for mount in mounts]
    if not any(map(Path(RESOLV_CONF).is_relative_to, taken)):
        bind = {"type": "bind", "source": str(resolv_conf), "options": ["bind", "ro"]}
        mounts.append({"destination": RESOLV_CONF, **bind})
    # Copies in memory, so that the image never holds the CA and its package manager still works.
    # Under another mount, a folder that is missing might not be ours to make.
    covered = any(map(Path(trust.LOCAL).is_relative_to, taken))
    for folder in [trust.STORE] + [trust.LOCAL] * (not covered):
        options = ["nosuid", "nodev", "noexec", "mode=755", "size=16m", "tmpcopyup"]
        mounts.append(
            {"destination": folder, "type": "tmpfs", "source": "tmpfs", "options": options}
        )
    return not covered
