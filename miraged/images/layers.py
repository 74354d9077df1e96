"""Reads through an image's layers before anything is unpacked from them.

umoci would keep a hostile entry inside the root without a word. Such an image is refused instead.
"""

import contextlib
import gzip
import io
import itertools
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
_EXTENSIONS = b"xgLK"  # These headers describe the entry that follows them.


def require_room(needed: int, free: int) -> None:
    """With the state folder's disk full, every sandbox would be frozen."""
    if needed > free // 2:
        raise MiragedError("it would take more than half of the state folder's free space")


def _require_few(count: int) -> None:
    if count > MAX_ENTRIES:
        raise MiragedError(f"it has more than {MAX_ENTRIES:,} entries")


def _skim(layer: Path) -> Iterator[int]:
    """Yields 1 for each entry, far faster than tarfile. It stops at whatever it is unsure of."""
    room = shutil.disk_usage(layer).free // 2
    with (
        contextlib.suppress(ValueError, *DAMAGE),
        io.BufferedReader(gzip.open(layer), 1 << 16) as stream,
    ):
        while (header := stream.read(512))[257:262] == b"ustar":
            kind, size = header[156], int(header[124:136].rstrip(b"\0"), 8)
            padded = size + -size % 512
            room -= 512 + padded
            if size < 0 or room < 0:
                return
            if kind in _EXTENSIONS:
                if size > _BLOCK or b"size=" in stream.read(padded):
                    return
            else:
                yield 1
                if size and kind != ord("0"):
                    return
                if size:
                    stream.seek(padded, io.SEEK_CUR)


def _climbs_out(path: str) -> bool:
    return posixpath.normpath(path.lstrip("/")).partition("/")[0] == ".."


def members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    for count, entry in enumerate(archive, 1):
        archive.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
        _require_few(count)
        yield entry


def _entries(layer: Path) -> Iterator[tarfile.TarInfo]:
    try:
        with tarfile.open(layer) as archive:
            yield from members(archive)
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
            _require_few(count)
            if count == MAX_ENTRIES // 20:  # Few images come this far, and pay for a second pass.
                skimmed = itertools.chain.from_iterable(map(_skim, layers))
                _require_few(sum(itertools.islice(skimmed, MAX_ENTRIES + 1)))
