"""How much is read of what an agent, an image or a container controls."""

import os

from miraged.containers import group, trust
from miraged.daemon import metrics
from miraged.zones import untrusted
from miraged.zones.disarm import disarm
from miraged.zones.messages import Guarded
from tests.limits.trial import KIB, MIB, capped, each


def zones_file(size, folder):
    (folder / "passwd").write_bytes(bytes(size))
    return "cut" * (len(untrusted.read(folder / "passwd")) < size)


def containers_bundle(size, folder):
    (folder / "bundle").write_bytes(bytes(size))
    with (folder / "bundle").open() as file:
        return "cut" * (len(trust._read(file.fileno())) < size)


def cgroups(count, folder):
    for number in range(len(os.listdir(folder)), count - 1):
        (folder / str(number)).mkdir()
    return "cut" * (len(list(group.walk(folder))) < count)


def series(count, _):
    family = metrics._family("x", "", "n", {(str(number),): 1 for number in range(count)})
    return "cut" * (len(family.samples) < count)


def swept(folder):
    moved, faults = disarm(Guarded(source=str(folder), inode=folder.stat().st_ino, paths=[]))
    assert not faults
    return "renamed" * bool(moved)


def git_settings(size, folder):
    (git := folder / str(size) / ".git").mkdir(parents=True)
    (git / "HEAD").write_text("ref: refs/heads/main\n")
    (git / "config").write_text("[user]\nname = ".ljust(size - 1, "a") + "\n")
    return swept(folder)


def depth(length, folder):
    (folder / (("d" * 99 + "/") * 34).ljust(length - 1, "e")).mkdir(parents=True)
    return swept(folder)


@each(
    ("sandboxes", "the first 8 MiB", 8 * MIB, zones_file, "cut"),
    ("containers", "The first 4 MiB", 4 * MIB, containers_bundle, "cut"),
    ("containers", "at most 4,096 cgroups", 4096, cgroups, "cut"),
    ("monitoring", "at most 500 series", 500, series, "cut"),
    ("mounts", "over 64 KiB", 64 * KIB, git_settings, "renamed"),
    ("mounts", "3,500 bytes", 3500, depth, "renamed"),
)
def test_it_is_read_up_to_a_limit_and_no_further(limit, tmp_path):
    with capped():
        limit.check(tmp_path)
