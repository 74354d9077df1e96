"""The few files that miraged puts in a zone's root. All but `from_host` run rooted in it."""

import os
from pathlib import Path

from miraged.zones import untrusted, users
from miraged.zones.messages import Root
from miraged.zones.users import User

CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
HOSTNAME = "sandbox"

_OTHER_BUNDLES = ["/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"]
# Where update-ca-certificates looks, so that installing ca-certificates keeps the run's CA.
LOCAL_CA = "/usr/local/share/ca-certificates/miraged.crt"
# Public facts that programs under /usr need.
_FROM_HOST = [CA_BUNDLE, "/etc/ld.so.cache", "/etc/os-release", "/etc/protocols", "/etc/services"]
_FOLDERS = ["usr", "etc/alternatives", "home", "mnt", "opt", "run", "var/cache", "var/log"]
_USR_LINKS = ["bin", "sbin", "lib", "lib32", "lib64"]


def from_host() -> dict[str, bytes]:
    return {path: data for path in _FROM_HOST if (data := untrusted.read(path))}


class Furnisher:
    def __init__(self, first_id: int) -> None:
        self._first_id = first_id

    def default_root(self, host_files: dict[str, bytes], user: str) -> None:
        for folder in _FOLDERS:
            self._folder(Path("/", folder))
        for name in _USR_LINKS:
            Path("/", name).symlink_to(f"usr/{name}")
            self._own(Path("/", name))
        for path, data in host_files.items():
            self._write(path, data)
        accounts = {"root": (0, "/root"), "nobody": (65534, "/home/nobody")}
        name = user.partition(":")[0]
        if name in (*accounts, "0", "65534"):
            name = "agent"
        uid, name = (int(name), "agent") if name.isdecimal() else (1000, name)
        accounts[name] = uid, f"/home/{name}"
        passwd = "".join(f"{n}:x:{i}:{i}::{home}:/bin/sh\n" for n, (i, home) in accounts.items())
        group = "".join(f"{n}:x:{i}:\n" for n, (i, _) in accounts.items())
        self._write("/etc/passwd", passwd.encode())
        self._write("/etc/group", group.encode())
        self._write("/etc/nsswitch.conf", b"passwd: files\ngroup: files\nhosts: files dns\n")
        for uid, home in accounts.values():
            self._folder(Path(home), uid, uid, 0o700)

    def any_root(self, root: Root) -> User:
        for link in filter(os.path.islink, ("/dev", "/proc")):  # bubblewrap might follow it.
            os.unlink(link)
        for folder in ("/tmp", "/var/tmp"):
            self._folder(Path(folder), mode=0o1777)
        self._write("/etc/hostname", f"{HOSTNAME}\n".encode())
        self._write("/etc/hosts", f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n".encode())
        for path, data in root.files.items():
            self._write(path, data)
        if root.certificate:
            for bundle in [CA_BUNDLE, *filter(os.path.exists, _OTHER_BUNDLES)]:
                self._write(bundle, untrusted.read(bundle) + b"\n" + root.certificate)
            if root.rootfs:
                self._write(LOCAL_CA, root.certificate)
        user = users.resolve(root.user)
        self._folder(Path(user.home), user.uid, user.gid, 0o700)
        for mount in root.mounts:  # bubblewrap would make these, and close them to all but root.
            self._folder(Path(mount.target).parent)
        for folder in root.folders:
            self._folder(Path(folder))
        return user

    def _own(self, path: Path, uid: int = 0, gid: int = 0) -> None:
        os.lchown(path, self._first_id + uid, self._first_id + gid)

    def _folder(self, path: Path, uid: int = 0, gid: int = 0, mode: int = 0o755) -> None:
        path = path.resolve()
        if not path.is_dir():
            self._folder(path.parent)
            path.mkdir()
            path.chmod(mode)
            self._own(path, uid, gid)

    def _write(self, name: str, data: bytes) -> None:
        path = Path(name)
        self._folder(path.parent)
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        self._own(path)
