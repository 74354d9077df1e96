"""Keeps a writable mount from becoming a way out, or code that the host runs unasked."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from miraged.errors import MiragedError
from miraged.kernel import linux
from miraged.zones import placeholder, repositories
from miraged.zones.forking import rooted_at

MAX_GUARDS = 2000


class Guards:
    """What must be pinned, made read-only or hidden in one mounted folder."""

    def __init__(self, source: str, hold: Callable[[Path, int], None]) -> None:
        self.read_only: set[Path] = set()
        self.hidden: set[Path] = set()
        self._source = source
        self._hold = hold

    def survey(self, folder: str) -> None:
        """`folder` is a plain view of the mount's source."""
        with rooted_at(folder):
            for parent, entries in walk():
                if repositories.is_git_folder(parent, entries):
                    self._git_folder(parent)
                for entry in entries:
                    self._entry(entry)
                if len(self.read_only) + len(self.hidden) > MAX_GUARDS:
                    raise MiragedError(
                        f"it has over {MAX_GUARDS} git controls, sockets and set-id files to guard"
                    )

    def apply(self, folder: str, blank: str) -> None:
        """`folder` is the view that the zone will get, and `blank` an empty file."""
        blanks = {path: linux.clone_mount(blank, linux.MS_RDONLY) for path in self.hidden}
        # A folder that is a mount point cannot be renamed, and replaced with an unguarded copy.
        pinned = {parent for path in self.read_only for parent in path.parents[:-1]}
        with rooted_at(folder):
            for path in sorted(pinned | self.read_only - {Path("/")}):
                flags = linux.MS_RDONLY if path in self.read_only else 0
                linux.attach_mount(linux.clone_mount(str(path), flags), str(path))
            for path, tree in blanks.items():
                linux.attach_mount(tree, str(path))

    def _entry(self, entry: os.DirEntry[str]) -> None:
        if entry.is_dir(follow_symlinks=False):
            return
        with contextlib.suppress(FileNotFoundError):
            mode = entry.stat(follow_symlinks=False).st_mode
            if stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):
                self.hidden.add(Path(entry.path))
            elif entry.name == ".git" or is_privileged(entry.path, mode):
                self.read_only.add(Path(entry.path))

    def _git_folder(self, git: Path) -> None:
        owner = git.stat()
        if not os.path.lexists(git / "commondir") or placeholder.is_at(git / "commondir"):
            self._hold(git / "commondir", placeholder.place(git / "commondir"))
            for missing in repositories.make_controls(git):
                os.lchown(missing, owner.st_uid, owner.st_gid)
        for path in repositories.controls(git, self._source):
            self.read_only.add(path)
            # A hook is often a link to a script in the work tree.
            links = [path, *path.iterdir()] if path.is_dir() else [path]
            self.read_only |= {p.resolve() for p in links if p.is_symlink() and p.exists()}


def is_privileged(path: str, mode: int) -> bool:
    """A write through a shared mapping would change such a file and leave it its privilege."""
    if not stat.S_ISREG(mode):
        return False
    if mode & (stat.S_ISUID | stat.S_ISGID):
        return True
    with contextlib.suppress(OSError):
        return bool(mode & 0o111 and os.getxattr(path, "security.capability"))
    return False


def walk() -> Iterator[tuple[Path, list[os.DirEntry[str]]]]:
    folders = ["/"]
    while folders:
        folder = folders.pop()
        try:
            entries = list(os.scandir(folder))
        except FileNotFoundError:
            continue
        yield Path(folder), entries
        folders += (entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
