"""Checks a request for a sandbox, and the files that it names."""

import hashlib
import re
from pathlib import Path, PurePosixPath

import msgspec

from miraged.control import Create
from miraged.errors import MiragedError, describe
from miraged.evidence.records import Mount
from miraged.paths import CACHE_DIR, image_root, overlap
from miraged.policy.matching import credential_header
from miraged.policy.model import Policy, ProxyCommand
from miraged.zones import proxy

MAX_MOUNTS = 100
MAX_SECRET = 16 << 10


def check_name(name: str) -> None:
    if name and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", name):
        raise MiragedError(
            f"{name!r} cannot name a sandbox: use up to 63 letters, digits, '_', '.' or '-'"
        )


def check(request: Create, policy: Policy, state_dir: Path) -> None:
    check_name(request.name)
    if not re.fullmatch(r"[\w.$-]+(:[\w.$-]+)?", request.root.user, re.ASCII):
        raise MiragedError(f"{request.root.user!r} is not USER or USER:GROUP")
    if request.prove and policy.mode == "audit":
        raise MiragedError("in audit mode the gate blocks nothing, so there is nothing to prove")
    if policy.inbound or any(rule.cidr for rule in policy.allow):
        raise MiragedError(
            "`cidr` and `inbound` are for attached containers, and this sandbox would have no "
            "network but the gate. Remove them; a `tcp` rule reaches one host and port"
        )
    root = request.root
    if len(root.mounts) > MAX_MOUNTS:
        raise MiragedError(f"a sandbox takes at most {MAX_MOUNTS} mounts")
    if root.rootfs is not None and not Path(root.rootfs).is_dir():
        raise MiragedError(f"the root {root.rootfs} is not a folder")
    targets = [_target(mount) for mount in root.mounts]
    if len(set(targets)) < len(targets):
        raise MiragedError(f"two mounts have the target {max(targets, key=targets.count)}")
    state_dir = state_dir.resolve()
    if request.image and root.rootfs != str(image_root(state_dir, request.image)):
        raise MiragedError(f"{root.rootfs} is not where the image {request.image} is kept")
    own_root = [root.rootfs] if root.rootfs and not request.image else []
    for source in [*own_root, *(mount.source for mount in root.mounts)]:
        _check_source(Path(source), state_dir, policy)
    for mount in root.mounts:
        if mount.writable and overlap(Path(mount.source), CACHE_DIR.resolve()):
            raise MiragedError(
                f"cannot mount {mount.source} writable: it overlaps {CACHE_DIR}, which holds code "
                "for the kernel. Mount less, or read-only"
            )
    for secret in (Path(credentials.file).resolve() for credentials in policy.credentials):
        if not root.rootfs and secret.is_relative_to("/usr"):
            raise MiragedError(f"the sandbox would see the secret {secret}: move it out of /usr")


def check_proxy(policy: Policy, state_dir: Path) -> None:
    if not policy.repositories or policy.proxy == "none":
        return
    if isinstance(policy.proxy, ProxyCommand):
        for mount in proxy.named_files(policy.proxy):
            _check_source(Path(mount.source), state_dir.resolve(), policy)
    else:
        proxy.require_apt_cacher()


def check_policy(request: Create, policy: Policy, state_dir: Path) -> None:
    """For a new policy on a sandbox that is already there."""
    check(msgspec.structs.replace(request, prove=False), policy, state_dir)
    check_proxy(policy, state_dir)


def _target(mount: Mount) -> PurePosixPath:
    target = PurePosixPath(mount.target)
    if target.root != "/" or ".." in target.parts or len(target.parts) < 2:
        raise MiragedError(f"cannot mount at {mount.target!r}: give an absolute path below /")
    if target.parts[1] in ("proc", "dev"):
        raise MiragedError(f"cannot mount at {target}: /proc and /dev are the sandbox's own")
    return target


def _check_source(source: Path, state_dir: Path, policy: Policy) -> None:
    if not source.exists():
        raise MiragedError(f"cannot mount {source}: it does not exist")
    if source != source.resolve():
        raise MiragedError(f"cannot mount {source}: give an absolute path with no links in it")
    if not (source.is_dir() or source.is_file()) or source.parts[1:2] in [("proc",), ("sys",)]:
        raise MiragedError(f"cannot mount {source}: only ordinary files and folders can go in")
    if overlap(source, state_dir):
        raise MiragedError(
            f"cannot mount {source}: it overlaps {state_dir}, which holds the signing key. "
            "Mount less, or use another --state-dir"
        )
    for credentials in policy.credentials:
        secret = Path(credentials.file)
        if secret.is_relative_to(source) or secret.resolve().is_relative_to(source):
            raise MiragedError(f"cannot mount {source}: it holds the secret {credentials.file}")


def file_digest(path: str) -> str:
    """Empty for a file that is gone, or that was a pipe: its policy then stays as it is."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if Path(path).is_file() else ""


def read_secrets(policy: Policy) -> dict[str, bytes]:
    secrets = {}
    for credentials in policy.credentials:
        path = Path(credentials.file)
        try:
            if not path.is_file() or path.stat().st_size > MAX_SECRET:
                raise ValueError(f"it must be a file of at most {MAX_SECRET} bytes")
            secrets[credentials.file] = path.read_bytes()
            credential_header(credentials, secrets[credentials.file])
        except (OSError, ValueError) as error:
            raise MiragedError(f"cannot use the secret {path}: {describe(error)}") from None
    return secrets
