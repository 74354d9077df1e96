"""Claims of the threat model that no test of a single part shows."""

import contextlib
import resource
import signal
import subprocess

import pytest

from tests.support.instance import Instance, select, until
from tests.support.upstream import Upstream

IO_URING = """
import ctypes
libc = ctypes.CDLL(None, use_errno=True)
print(libc.syscall(425, 1, ctypes.create_string_buffer(120)) >= 0 or ctypes.get_errno())
"""


@pytest.fixture(scope="module")
def miraged(tmp_path_factory):
    with contextlib.closing(Instance(tmp_path_factory.mktemp("claims"))) as shared:
        yield shared.start()


def test_a_folder_that_holds_a_secret_or_the_log_cannot_be_mounted(miraged, tmp_path):
    (tmp_path / "key").write_text("the secret")
    rule = {"url": "https://a.example.test/", "credentials": {"file": str(tmp_path / "key")}}
    assert miraged.run("cat /m/key", "-m", f"{tmp_path}:/m").stdout == "the secret"
    run = miraged.run("cat /m/key", "-m", f"{tmp_path}:/m", policy={"allow": [rule]})
    assert (run.code, run.stdout, "holds the secret" in run.stderr) == (125, "", True)
    for folder in (miraged.folder, *filter(lambda path: path.is_dir(), miraged.state.iterdir())):
        done = miraged.cli("run", "-m", f"{folder}:/m", "--", "true")
        assert (done.returncode, "holds the signing key" in done.stderr) == (125, True)


def test_sandboxes_in_no_group_share_no_cache(miraged):
    with Upstream() as upstream:
        upstream.routes["/a.deb"] = b"package"
        policy = {"repositories": [{"url": f"{upstream.url}/"}], "hosts": upstream.hosts}
        fetched = []
        for name in ("a", "b"):
            miraged.create(name, policy=policy)
        for name in ("a", "a", "b"):
            assert miraged.exec(name, f"curl -s {upstream.url}/a.deb").stdout == "package"
            fetched.append(len(upstream.targets))
    assert fetched == [1, 1, 2]


def test_a_sandbox_has_no_io_uring(miraged):
    argv = ["/usr/bin/python3", "-c", IO_URING]
    assert subprocess.run(argv, capture_output=True, check=True).stdout == b"True\n"
    assert miraged.run(argv).stdout == "1\n"


def test_a_name_whose_run_could_not_be_ended_does_not_stop_the_next_daemon(tmp_path):
    with contextlib.closing(Instance(tmp_path)) as instance:
        first = instance.start().create("box")
        instance.exec("box", ["true", "x" * 4000], check=True)
        [log] = instance.state.rglob("events.jsonl")
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        full = log.stat().st_size, unlimited[1]
        resource.prlimit(instance.daemon.pid, resource.RLIMIT_FSIZE, full)
        assert "cannot write the evidence" in instance.cli("kill", "box").stderr
        resource.prlimit(instance.daemon.pid, resource.RLIMIT_FSIZE, unlimited)
        second = instance.create("box")
        instance.stop(signal.SIGKILL)
        assert instance.start().ps()["box"]["run"] == second
        assert instance.events(first)[-1]["type"] == "end"


@pytest.fixture
def on_a_small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mkfs.ext4", "-q", tmp_path / "image", "64M"], check=True, capture_output=True)
    subprocess.run(["mount", "-o", "loop", tmp_path / "image", disk], check=True)
    with contextlib.closing(Instance(disk)) as instance:
        yield instance.start()
    subprocess.run(["umount", "-l", disk], check=True)


@pytest.mark.parametrize("opening", ["exec >/w/f", "exec >/tmp/f; rm /tmp/f"])
def test_one_that_fills_the_disk_outside_its_root_is_frozen_alone(on_a_small_disk, opening):
    instance = on_a_small_disk
    for name in ("neighbour", "hog"):
        (work := instance.folder / name).mkdir()
        instance.create(name, "-m", f"{work}:/w:rw")
    instance.exec("hog", f"({opening}; while :; do cat /dev/zero; sleep 0.01; done) 2>&- &")
    until(lambda: instance.ps()["hog"]["state"] == "frozen")
    assert select(instance.events("neighbour"), "state") == []
    assert instance.exec("neighbour", "echo on").stdout == "on\n"
    instance.cli("kill", "hog", check=True)
    (instance.folder / "hog/f").unlink(missing_ok=True)
