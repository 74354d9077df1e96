"""A real sandbox works at each limit."""

import os

import pytest

import miraged
from tests.limits.trial import MEMORY, MIB, each, status
from tests.support.instance import Instance


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    yield (host := Instance(tmp_path_factory.mktemp("limits") / "host").start())
    host.close()


def start(host, *options):
    done = host.cli("run", *options, "--", "true")
    return done.stderr or "it failed" if done.returncode else ""


def name(length, host, _):
    return start(host, "--name", "n" * length)


def mounts(count, host, folder):
    return start(host, *(f"--mount={folder}:/m{number}" for number in range(count)))


def guards(count, host, folder):
    for number in range(len(os.listdir(folder)), count):
        os.mkfifo(folder / str(number))
    return start(host, f"--mount={folder}:/m:rw")


def disk(size, host, folder):
    (folder / "policy").write_text(f"version: 1\nlimits: {{disk: {size}}}")
    return start(host, "--policy", folder / "policy")


def output(size, host, _):
    with miraged.Sandbox(state_dir=host.state) as box:
        return "truncated" * box.exec(f"head -c {size} /dev/zero").truncated


def file(size, host, _):
    with miraged.Sandbox(state_dir=host.state) as box:
        box.exec(f"truncate -s {size} /tmp/file")
        assert len(box.read_file("/tmp/file")) == size


@pytest.mark.timeout(60)
@each(
    ("sandboxes", "Up to 63 letters", 63, name, "up to 63 letters"),
    ("sandboxes", "At most 100", 100, mounts, "at most 100 mounts"),
    ("sandboxes", "over 2,000 things", 2000, guards, "over 2000"),
    ("sandboxes", "At least 8 MiB", 8 * MIB, disk, "8 MiB", -1),
    ("python", "10 MiB by default", 10 * MIB, output, "truncated"),
    ("python", "100 MiB by default", 100 * MIB, file, "104,857,600 bytes"),
)
def test_a_sandbox_works_at_a_limit_and_not_past_it(limit, host, tmp_path):
    limit.check(host, tmp_path)
    assert status("VmHWM", host.daemon.pid) < MEMORY
