"""Reads through an image's layers before anything is unpacked from them.

umoci would keep a hostile entry inside the root without a word. Such an image is refused instead.
"""

import lzma
import posixpath
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from miraged.errors import MiragedError

MAX_ENTRIES = 2_000_000
DAMAGE = (tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError)
_BLOCK = 4096


def require_room(needed: int, free: int) -> None:
    """With the state folder's disk full, every sandbox would be frozen."""
    if needed > free // 2:
        raise MiragedError("it would take more than half of the state folder's free space")


def _climbs_out(path: str) -> bool:
    return posixpath.normpath(path.lstrip("/")).partition("/")[0] == ".."


def _entries(layer: Path) -> Iterator[tarfile.TarInfo]:
    try:
        with tarfile.open(layer) as archive:
            for entry in archive:
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
                yield entry
    except DAMAGE as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise MiragedError(f"the layer {layer.name[:12]} is damaged: {reason}") from None


def check(layers: list[Path]) -> None:
    exits: set[PurePosixPath] = set()  # Links that climb out: harmless, until written through.
    needed = count = 0
    for layer in layers:
        free = shutil.disk_usage(layer).free
        for entry in _entries(layer):
            path = PurePosixPath(posixpath.normpath(entry.name.lstrip("/")))
            if (
                _climbs_out(entry.name)
                or (entry.islnk() and _climbs_out(entry.linkname))
                or (exits and not exits.isdisjoint(path.parents))
            ):
                raise MiragedError(f"its entry {entry.name!a} points outside the image")
            exits.discard(path)
            if entry.issym() and _climbs_out(posixpath.join(path.parent, entry.linkname)):
                exits.add(path)
            needed, count = needed + entry.size + _BLOCK, count + 1
            require_room(needed, free)
            if count > MAX_ENTRIES:
                raise MiragedError(f"it has more than {MAX_ENTRIES:,} entries")
