"""How to know a git repository, and which of its files say what git runs."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from miraged.zones import untrusted

_NAMED_IN_CONFIG = re.compile(
    rb'^\s*(hookspath|path)\s*=\s*"?([^\n"#;]+)', re.IGNORECASE | re.MULTILINE
)
_GIT_CONTROLS = ("config", "config.worktree", "hooks", "commondir")


def is_git_folder(folder: Path, entries: list[os.DirEntry[str]]) -> bool:
    """First by what a guarded repository cannot lose, so that no agent can disguise one."""
    names = {entry.name.casefold() for entry in entries}  # Some file systems ignore case.
    if folder.name == ".git":
        return bool(names & {"head", "config"})
    config = untrusted.read(folder / "config") if {"config", "hooks"} <= names else b""
    if b"repositoryformatversion" in config:
        return True
    return "head" in names and ("commondir" in names or {"objects", "refs"} <= names)


def controls(git: Path, source: str, trees: Collection[Path] = ()) -> Iterator[Path]:
    """The files and folders that say what git runs. A link on the way to one stands for it.

    `trees` are further work trees, in each of which a relative `hooksPath` is looked up afresh.
    """
    own = [git / name for name in _GIT_CONTROLS]
    for named in [*own, *_named_in_config(git, source, trees)]:
        path = Path(os.path.normpath(next(filter(os.path.islink, named.parents[::-1]), named)))
        if path.name and os.path.lexists(path):
            yield path


def make_controls(git: Path) -> Iterator[Path]:
    """Makes, empty, each control that git would obey if the agent were to create it."""
    if not os.path.lexists(git / "hooks"):
        (git / "hooks").mkdir()
        yield git / "hooks"
    split = b"worktreeconfig" in untrusted.read(git / "config").lower()
    for name in ["config", "config.worktree"][: 1 + split]:
        if not os.path.lexists(git / name):
            (git / name).touch()
            yield git / name


def _named_in_config(git: Path, source: str, trees: Collection[Path]) -> Iterator[Path]:
    """A folder of hooks, and files of further settings, that lie in the mount."""
    for key, value in _NAMED_IN_CONFIG.findall(untrusted.read(f"{git}/config")):
        named = Path(os.fsdecode(value.strip()))
        if not named.is_absolute():
            # The hooks of a push run in the git folder, and the others in a work tree.
            starts = [git] if key.lower() == b"path" else [git, git.parent, *trees]
            yield from (start / named for start in starts)
        elif named.is_relative_to(source):
            yield "/" / named.relative_to(source)
