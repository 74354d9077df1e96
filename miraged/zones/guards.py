"""Keeps a writable mount from becoming a way out, or code that the host runs unasked."""

import contextlib
import fcntl
import os
import re
import stat
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from miraged.errors import MiragedError
from miraged.kernel import linux
from miraged.zones import untrusted
from miraged.zones.forking import rooted_at

MAX_GUARDS = 2000

_LOCK_TRIES = 100
_NAMED_IN_CONFIG = re.compile(
    rb'^\s*(hookspath|path)\s*=\s*"?([^\n"#;]+)', re.IGNORECASE | re.MULTILINE
)
_GIT_CONTROLS = ("config", "config.worktree", "hooks", "commondir")
# git takes its hooks and configuration from wherever `commondir` points, and only a file that
# exists can be made read-only. So for the length of the run there is one that points nowhere else.
PLACEHOLDER = b"./././.\n"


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
                if is_git_folder(parent, entries):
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
        if not os.path.lexists(git / "commondir") or _is_placeholder(git / "commondir"):
            self._hold(git / "commondir", _placeholder(git / "commondir"))
            for missing in _make_controls(git):
                os.lchown(missing, owner.st_uid, owner.st_gid)
        for path in controls(git, self._source):
            self.read_only.add(path)
            # A hook is often a link to a script in the work tree.
            links = [path, *path.iterdir()] if path.is_dir() else [path]
            self.read_only |= {p.resolve() for p in links if p.is_symlink() and p.exists()}


def controls(git: Path, source: str, trees: Collection[Path] = ()) -> Iterator[Path]:
    """The files and folders that say what git runs. A link on the way to one stands for it.

    `trees` are further work trees, in each of which a relative `hooksPath` is looked up afresh.
    """
    own = [git / name for name in _GIT_CONTROLS]
    for named in [*own, *_named_in_config(git, source, trees)]:
        path = Path(os.path.normpath(next(filter(os.path.islink, named.parents[::-1]), named)))
        if path.name and os.path.lexists(path):
            yield path


def is_git_folder(folder: Path, entries: list[os.DirEntry[str]]) -> bool:
    """First by what a guarded repository cannot lose, so that no agent can disguise one."""
    names = {entry.name.casefold() for entry in entries}  # Some file systems ignore case.
    if folder.name == ".git":
        return bool(names & {"head", "config"})
    if {"config", "hooks"} <= names and b"repositoryformatversion" in untrusted.read(
        f"{folder}/config"
    ):
        return True
    return "head" in names and ("commondir" in names or {"objects", "refs"} <= names)


def _named_in_config(git: Path, source: str, trees: Collection[Path]) -> Iterator[Path]:
    """A folder of hooks, and files of further settings, that lie in the mount."""
    for key, value in _NAMED_IN_CONFIG.findall(untrusted.read(f"{git}/config")):
        named = Path(os.fsdecode(value.strip()))
        if not named.is_absolute():
            starts = [git] if key.lower() == b"path" else [git.parent, *trees]
            yield from (start / named for start in starts)
        elif named.is_relative_to(source):
            yield "/" / named.relative_to(source)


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


def _make_controls(git: Path) -> Iterator[Path]:
    """Makes, empty, each control that git would obey if the agent were to create it."""
    if not os.path.lexists(git / "hooks"):
        (git / "hooks").mkdir()
        yield git / "hooks"
    split = b"worktreeconfig" in untrusted.read(git / "config").lower()
    for name in ["config", "config.worktree"][: 1 + split]:
        if not os.path.lexists(git / name):
            (git / name).touch()
            yield git / name


def _is_placeholder(path: Path) -> bool:
    return untrusted.read(path) == PLACEHOLDER


def _placeholder(path: Path) -> int:
    """Every sandbox that relies on the placeholder holds a shared lock on it."""
    for _ in range(_LOCK_TRIES):
        if not os.path.lexists(path):
            draft = path.with_name(f"commondir.{os.getpid()}")  # git must never see it empty.
            with draft.open("xb") as file:
                file.write(PLACEHOLDER)
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)
            draft.unlink()
        with contextlib.suppress(FileNotFoundError, BlockingIOError):
            lock = hold(str(path))
            if os.fstat(lock).st_nlink:
                return lock
            os.close(lock)
        time.sleep(0.01)
    raise MiragedError(f"another process keeps {path} locked")


def hold(path: str) -> int:
    """Never waits, since an agent can lock the file too."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return os.dup(file.fileno())


def release(path: str, lock: int) -> None:
    """The last holder removes the placeholder."""
    with contextlib.suppress(OSError):
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(lock), os.lstat(path)):
            os.unlink(path)
    os.close(lock)
