"""Where miraged keeps things."""

import os
from pathlib import Path

from miraged.errors import MiragedError

DEFAULT_STATE_DIR = "/var/lib/miraged"
CACHE_DIR = Path("/run/miraged-cache")
SEARCH_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def default_state_dir() -> str:
    return os.environ.get("MIRAGED_STATE_DIR") or DEFAULT_STATE_DIR


def plain(value: str | os.PathLike[str]) -> str:
    if not (value := os.fspath(value)) or not value.isprintable():
        raise MiragedError(f"{value!a} is empty, or not printable UTF-8")
    return value


def shipped(folder: str) -> Path:
    """`bpf` or `policies`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


def image_root(state_dir: Path, digest: str) -> Path:
    """Where the image with this `sha256:HEX` is unpacked."""
    return state_dir.resolve() / "images" / digest.removeprefix("sha256:") / "rootfs"


def overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)
