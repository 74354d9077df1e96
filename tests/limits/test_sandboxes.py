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


def denials(count, host, _):
    dial = "s = socket.socket(type=socket.SOCK_DGRAM); s.connect_ex(('198.18.0.1', 9))"
    run = host.run(["python3", "-Sc", f"import socket\nfor _ in range({count}): {dial}"])
    return "suppressed" * (len(run.records("socket", port=9)) < count)


def command(length, host, _):
    argv = ["curl", "-sA", "", "http://no.example.test/"]
    argv[2] = "a" * (length - len(" ".join(argv)) - 1)  # The last word ends in a NUL too.
    [denial] = host.run(argv).records("http")
    return "cut" * (denial["command"] != " ".join(argv))


@pytest.mark.timeout(60)
@each(
    ("sandboxes", "Up to 63 letters", 63, name, "up to 63 letters"),
    ("sandboxes", "At most 100", 100, mounts, "at most 100 mounts"),
    ("mounts", "over 2,000 things", 2000, guards, "over 2000"),
    ("sandboxes", "At least 8 MiB", 8 * MIB, disk, "8 MiB", -1),
    ("architecture", "1,000 at once", 1000, denials, "suppressed", 500),
    ("evidence", "its first 192 bytes", 192, command, "cut"),
    ("python", "10 MiB by default", 10 * MIB, output, "truncated"),
    ("python", "100 MiB by default", 100 * MIB, file, "104,857,600 bytes"),
)
def test_a_sandbox_works_at_a_limit_and_not_past_it(limit, host, tmp_path):
    limit.check(host, tmp_path)
    assert status("VmHWM", host.daemon.pid) < MEMORY
