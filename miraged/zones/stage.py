"""Prepares a zone's root and mounts, in a mount namespace that the host never sees.

Whatever a zone may only read comes through an overlay of its own. A plain bind mount would share
file locks, inotify events, pipes and unix sockets with the host and with other zones.
"""

import errno
import itertools
import os
import stat
from collections.abc import Callable
from pathlib import Path

from miraged.errors import MiragedError, describe
from miraged.evidence.records import Mount
from miraged.kernel import linux
from miraged.zones import disk, furnish, guards, users
from miraged.zones.forking import rooted_at
from miraged.zones.messages import Build, Guarded

DEVICES = ["null", "zero", "full", "random", "urandom", "tty"]

_INERT = linux.MS_NOSUID | linux.MS_NODEV


class Stage:
    """`binds` ends up as (path here, path in the zone), in the order to bind them."""

    def __init__(self, request: Build, userns: int, hold: Callable[[str, int], None]) -> None:
        self._request = request
        self._first_id = request.first_id
        self._hold = hold
        self._numbers = itertools.count()
        linux.unshare(linux.CLONE_NEWNS)
        linux.mount("none", "/", linux.MS_REC | linux.MS_SLAVE)
        disk.mount(request.scratch)
        scratch = linux.clone_mount(request.scratch, _INERT)
        # The stage must be where the zone's ids can reach, and hide nothing that could be mounted.
        self._base = Path("/sys")
        linux.mount("tmpfs", str(self._base), options="mode=0755")
        self._scratch = self._place(scratch)
        self._empty = self._new()
        self._blank = self._new(folder=False)
        self.root = self._new()
        self.binds: list[tuple[str, str]] = []
        self.writable: list[Guarded] = []
        self._make_root(userns)
        for name in DEVICES:  # Even the host's /dev/null can be locked.
            node = self._base / name
            os.mknod(node, stat.S_IFCHR, os.stat(f"/dev/{name}").st_rdev)
            node.chmod(0o666)
            self.binds.append((str(node), f"/dev/{name}"))
        for mount in sorted(request.root.mounts, key=lambda mount: Path(mount.target).parts):
            try:
                self.binds.append((self._mount(mount), self._target(mount)))
            except (OSError, MiragedError) as error:
                raise MiragedError(f"cannot mount {mount.source}: {describe(error)}") from None

    def _target(self, mount: Mount) -> str:
        """With no link in it: bubblewrap before 0.12 would follow one out of the zone."""
        with rooted_at(self.root):
            target = Path(os.path.realpath(mount.target))
        if target.parts[1:2] in [(), ("proc",), ("dev",)]:
            raise MiragedError(f"{mount.target} is a link to {target} in the sandbox's root")
        for view, outer in self.binds:
            if Path(outer) in target.parents:
                inner = Path(view, target.relative_to(outer))
                if os.path.realpath(inner) != str(inner):
                    raise MiragedError(f"part of {mount.target} is a link in the mount at {outer}")
        return str(target)

    def _new(self, *, folder: bool = True) -> str:
        path = self._base / str(next(self._numbers))
        path.mkdir() if folder else path.touch()
        return str(path)

    def _place(self, tree: int) -> str:
        path = self._new(folder=stat.S_ISDIR(os.fstat(tree).st_mode))
        linux.attach_mount(tree, path)
        return path

    def _view(self, source: str, idmap: int | None = None) -> str:
        try:
            return self._place(linux.clone_mount(source, _INERT, idmap=idmap))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            raise MiragedError(
                f"the file system of {source} has no idmapped mounts; ext4, xfs and btrfs do"
            ) from None

    def _read_only(self, folder: str, idmap: int | None = None) -> str:
        target = self._new()
        layers = f"lowerdir={self._view(folder, idmap)}:{self._empty}"
        linux.mount("overlay", target, _INERT | linux.MS_RDONLY, layers)
        return target

    def _make_root(self, userns: int) -> None:
        root = self._request.root
        upper, work = f"{self._scratch}/root", f"{self._scratch}/work"
        os.mkdir(upper)
        os.chown(upper, self._first_id, self._first_id)
        furnisher = furnish.Furnisher(self._first_id)
        if root.rootfs:
            os.mkdir(work)
            layers = f"lowerdir={self._view(root.rootfs, userns)},upperdir={upper},workdir={work}"
            # The upper layer is thrown away, so nothing need wait for the disk.
            linux.mount("overlay", self.root, _INERT, f"{layers},redirect_dir=on,volatile")
        else:
            linux.attach_mount(linux.clone_mount(upper), self.root)
            host_files = furnish.from_host()
            with rooted_at(self.root):
                furnisher.default_root(host_files, root.user)
            # Not idmapped: the zone may read only what any user of the host may.
            for folder in filter(os.path.isdir, ("/usr", "/etc/alternatives")):
                linux.attach_mount(linux.clone_mount(self._read_only(folder)), self.root + folder)
        with rooted_at(self.root):
            self._user = furnisher.any_root(root)

    def _mount(self, mount: Mount) -> str:
        source = Path(mount.source)
        found = source.stat()
        idmap = users.new_namespace(
            self._first_id, (found.st_uid, found.st_gid), (self._user.uid, self._user.gid)
        )
        if not mount.writable:
            if source.is_dir():
                return self._read_only(mount.source, idmap)
            return f"{self._read_only(str(source.parent), idmap)}/{source.name}"
        if guards.is_privileged(mount.source, found.st_mode):
            raise MiragedError("a set-id file cannot be mounted writable")
        view = self._view(mount.source, idmap)
        if source.is_dir():
            guard = guards.Guards(
                mount.source, lambda path, lock: self._hold(f"{source}{path}", lock)
            )
            guard.survey(self._view(mount.source))
            for path in map(Path, self._request.root.read_only):
                if path.is_relative_to(source):
                    guard.read_only.add("/" / path.relative_to(source))
            guard.apply(view, self._blank)
            paths = [bytes(path) for path in guard.read_only if path.name]
            self.writable.append(Guarded(mount.source, found.st_ino, paths))
        return view
