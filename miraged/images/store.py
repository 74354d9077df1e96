"""The unpacked images of one state folder.

images/HEX/      one image, whole or absent: `rootfs` and `image.json`
images/seen/KEY  a link to the image that a source was found to hold
images/scratch/  work in progress, of whoever has locked images/

A caller locks an image's folder, shared, until the daemon has saved a sandbox that names it.
"""

import contextlib
import fcntl
import hashlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from miraged import client, folders, transient
from miraged.errors import MiragedError, describe
from miraged.images import formats, sources
from miraged.paths import image_root

_ABOUT = "image.json"


class Image(msgspec.Struct, kw_only=True):
    version: Literal[1] = 1
    digest: str
    source: str  # As it was first named.
    settings: formats.Settings


class _Request(msgspec.Struct):
    name: str
    image: str = ""


class _Sandbox(msgspec.Struct):
    request: _Request


def _about(folder: Path) -> Image:
    return formats.decode((folder / _ABOUT).read_bytes(), Image)


class Images:
    def __init__(self, state_dir: Path) -> None:
        client.require_root()
        self._state_dir = state_dir
        self._folder = state_dir / "images"
        self._scratch = self._folder / "scratch"

    def hold(self, name: str, held: contextlib.ExitStack) -> Image:
        """Unpacks the image if it is new. It is not pruned before `held` is closed."""
        try:
            source = sources.find(name)
            seen = self._folder / "seen" / source.key
            while True:
                with contextlib.suppress(FileNotFoundError):
                    fd = held.enter_context(folders.locked(seen, fcntl.LOCK_SH))
                    if os.path.samestat(os.fstat(fd), seen.stat()):  # Not pruned meanwhile.
                        return _about(seen)
                with self._alone():
                    if not seen.exists():
                        self._add(name, source, seen)
        except (MiragedError, OSError) as error:
            raise MiragedError(f"cannot use the image {name}: {describe(error)}") from None

    def about(self, digest: str) -> Image:
        return _about(image_root(self._state_dir, digest).parent)

    def all(self) -> list[Image]:
        return [_about(folder) for folder in self._unpacked()]

    def users(self) -> dict[str, list[str]]:
        """The sandboxes on each image, by digest. They may have outlived their daemon."""
        users: dict[str, list[str]] = {}
        for saved in self._state_dir.glob("sandboxes/*.json"):
            with contextlib.suppress(FileNotFoundError):
                request = formats.decode(saved.read_bytes(), _Sandbox).request
                users.setdefault(request.image, []).append(request.name)
        return users

    def prune(self) -> list[str]:
        """Removes each image that is not in use, and returns their digests."""
        removed = []
        with self._alone():
            for folder in self._unpacked():
                digest = f"sha256:{folder.name}"
                with (
                    contextlib.suppress(BlockingIOError),
                    folders.locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB),
                ):
                    if digest not in self.users():
                        folder.rename(self._scratch / folder.name)
                        removed.append(digest)
            for link in self._folder.glob("seen/*"):
                if not link.exists():
                    link.unlink()
        return removed

    def _unpacked(self) -> list[Path]:
        return sorted(self._folder.glob("[0-9a-f]" * 64))

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        transient.make_state_dir(self._state_dir)
        self._folder.mkdir(0o700, exist_ok=True)  # Images hold setuid files and device nodes.
        with folders.locked(self._folder):
            folders.delete(self._scratch)
            self._scratch.mkdir()
            try:
                yield
            finally:
                folders.delete(self._scratch)

    def _add(self, name: str, source: sources.Source, seen: Path) -> None:
        from miraged.images.unpacking import Unpacker

        work, draft = self._scratch / "work", self._scratch / "draft"
        work.mkdir()
        unpacker = Unpacker(source.fetch(self._scratch), source.tag, work)
        config = unpacker.check()
        folder = self._folder / hashlib.sha256(config).hexdigest()
        if not folder.exists():
            settings = formats.decode(config, formats.Config).config or formats.Settings()
            image = Image(digest=f"sha256:{folder.name}", source=name, settings=settings)
            draft.mkdir()
            root = unpacker.unpack().rename(draft / "rootfs")
            if root.is_symlink() or not root.is_dir():
                raise MiragedError("its root is not a folder")
            (draft / _ABOUT).write_bytes(msgspec.json.encode(image))
            subprocess.run(["/bin/sync", "--file-system", draft], check=False)
            draft.rename(folder)
        seen.parent.mkdir(exist_ok=True)
        seen.unlink(missing_ok=True)
        seen.symlink_to(Path("..", folder.name))
