"""Claims of the threat model that no test of a single part shows."""

import contextlib
import resource
import signal
import subprocess

import pytest

from tests.support.instance import Instance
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
