"""Giving up root."""

import os
import sys
from collections.abc import Iterator, Sequence

from miraged.kernel import landlock, linux, seccomp

# Whole folders, because a rule follows an inode, and files such as resolv.conf get replaced.
_SYSTEM = ["/etc", "/lib", "/usr", "/run", "/sys/devices/system/cpu"]


def become(uid: int, gid: int, groups: Sequence[int] = ()) -> None:
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


def _needed_folders() -> Iterator[str]:
    """Code, the resolver's settings and the trusted roots, wherever this host keeps them."""
    yield from (*_SYSTEM, sys.base_prefix, *sys.path)
    yield from os.environ.get("SSL_CERT_DIR", "").split(":")
    for file in ("/etc/resolv.conf", "/etc/hosts", os.environ.get("SSL_CERT_FILE")):
        if file:
            yield os.path.dirname(os.path.realpath(file))


def confine(uid: int) -> None:
    """For miraged's own unprivileged processes. Call it before starting any thread."""
    program = seccomp.base_filter()
    os.chdir("/")
    if landlock.version():
        # libuv keeps /dev/null open, to have a descriptor to shed connections with when all are
        # taken. Without it, a full gate would spin, and every new connection would try for it.
        landlock.read_only(_needed_folders(), os.devnull)
    become(uid, uid)
    linux.set_capabilities(0)
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
    seccomp.install(program)
