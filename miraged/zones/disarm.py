"""Sets aside whatever an agent left in a writable mount for the host's git to run.

No mount can guard a repository that does not exist yet, so this follows the sandbox's end.
Nothing is deleted: what is set aside keeps its place, under a name that nothing can point at.
"""

import contextlib
import os
import re
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path

from miraged.errors import MiragedError, describe
from miraged.kernel import linux, visit
from miraged.zones import guards, placeholder, untrusted
from miraged.zones.messages import Guarded
from miraged.zones.repositories import controls, is_git_folder

# A deeper folder could hold what only a link can name, and no walk by path would find.
_MAX_PATH = 3500
_MAX_CONFIG = 64 << 10
_FOLLOW_NO_LINK = 0x200000

# The settings that run nothing and name no other file, by section.
_INERT = {
    b"core": b"repositoryformatversion filemode bare logallrefupdates ignorecase symlinks "
    b"autocrlf sparsecheckout sparsecheckoutcone",
    b"extensions": b"objectformat refstorage",
    b"remote": b"url fetch tagopt mirror",
    b"branch": b"remote merge rebase",
    b"submodule": b"url active",
    b"user": b"name email",
}
_SECTION = re.compile(rb'\[(\w+)(?: "[^"\\\x00-\x1f]*")?\]')
# With no quote or backslash, git cannot read a line as more than one setting.
_SETTING = re.compile(rb'[ \t]*(\w+) = [^"\\\x00-\x1f]*')


def inert_lines(config: bytes) -> Iterator[bytes]:
    keys: list[bytes] = []
    for line in config.splitlines():
        if line.lstrip().startswith(b"["):
            section = _SECTION.fullmatch(line)
            keys = _INERT.get(section[1], b"").split() if section else []
            if keys:
                yield line
        elif (setting := _SETTING.fullmatch(line)) and setting[1].lower() in keys:
            yield line


def disarm(guarded: Guarded) -> tuple[list[str], list[str]]:
    """The host's paths of what was set aside, and what went wrong."""
    sweep = _Sweep(guarded)
    try:
        # As the agent saw it, with no mount below. Another sandbox may be swapping links in.
        view = linux.clone_mount(guarded.source, _FOLLOW_NO_LINK)
        try:
            if os.fstat(view).st_ino != guarded.inode:
                raise MiragedError(f"{guarded.source} has been replaced")
            visit.below(view, sweep.run)
        finally:
            os.close(view)
    except (OSError, MiragedError) as error:
        if os.path.lexists(guarded.source):
            sweep.faults.append(describe(error))
    return sweep.moved, sweep.faults


class _Sweep:
    def __init__(self, guarded: Guarded) -> None:
        self.moved: list[str] = []
        self.faults: list[str] = []
        self._source = guarded.source
        self._trees: list[Path] = []  # Where git might run under another repository's settings.
        self._guarded = {Path(os.fsdecode(path)) for path in guarded.paths}

    def run(self) -> None:
        repositories = set()
        for folder, entries in guards.walk():
            if len(bytes(folder)) > _MAX_PATH:
                entries.clear()
                self._set_aside(folder)
            elif is_git_folder(folder, entries):
                repositories.add(folder)
            if entries and self._is_new(folder / ".git") and not os.path.isdir(folder / ".git"):
                self._trees.append(folder)
            if entries and self._is_new(folder / "commondir"):
                self._trees += folder, folder.parent
        # Innermost first, since one may lie in another's hooks.
        for git in sorted(repositories, reverse=True):
            with self._going_on():
                self._repository(git, is_worktree=git.parent.parent in repositories)

    @contextlib.contextmanager
    def _going_on(self) -> Iterator[None]:
        """An agent can make one step fail, as by filling the disk. That must not spare the rest."""
        try:
            yield
        except OSError as error:
            self.faults.append(describe(error))

    def _repository(self, git: Path, *, is_worktree: bool) -> None:
        if self._is_new(git / "config"):
            with self._going_on():
                self._filter(git / "config")
        for control in set(controls(git, self._source, self._trees)) - {git / "config"}:
            if self._is_new(control) and not _is_harmless(control, is_worktree=is_worktree):
                self._set_aside(control)

    def _is_new(self, path: Path) -> bool:
        return os.path.lexists(path) and self._guarded.isdisjoint([path, *path.parents])

    def _filter(self, config: Path) -> None:
        found = config.lstat()
        # A copy for each of many hard links would fill the disk.
        small = found.st_nlink == 1 and found.st_size <= _MAX_CONFIG
        content = untrusted.read(config) if small else b""
        inert = b"".join(line + b"\n" for line in inert_lines(content))
        if not stat.S_ISREG(found.st_mode) or (inert, len(inert)) != (content, found.st_size):
            self._set_aside(config)
            with config.open("xb") as file:
                os.fchown(file.fileno(), found.st_uid, found.st_gid)
                file.write(inert)

    def _set_aside(self, path: Path) -> None:
        aside = path.with_name(f"{path.name[:40]}.untrusted-{secrets.token_hex(8)}")
        with self._going_on():
            path.rename(aside)
            self.moved.append(f"{self._source}{aside}")


def _is_harmless(control: Path, *, is_worktree: bool) -> bool:
    """What `git init` and `git worktree add` make."""
    if control.is_symlink():
        return False
    if control.is_dir():
        return all(name.endswith(".sample") for name in os.listdir(control))
    allowed = [placeholder.CONTENT, *[b"../..\n"] * is_worktree]
    return control.name == "commondir" and untrusted.read(control) in allowed
