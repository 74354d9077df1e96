"""Limits, as far as any host can show them. tests/vm has those that need the controllers."""

import subprocess

import pytest

from miraged.zones import limits
from tests.support.instance import until
from tests.support.machine import DEMO_DATA


@pytest.mark.parametrize("root", [(), ("--rootfs", DEMO_DATA / "root")])
def test_the_disk_limit_holds_and_leaves_no_loop_device(miraged, root):
    script = "head -c 20M /dev/zero > ~/a && echo fits; head -c 20M /dev/zero > /tmp/b"
    run = miraged.run(script, *root, policy={"limits": {"disk": "32 MiB"}})
    assert (run.stdout, "No space left" in run.stderr) == ("fits\n", True)
    assert f"limits.disk: {32 << 20} bytes" in run.events[0]["enforced"]
    until(lambda: str(miraged.state) not in subprocess.getoutput("losetup --list"))


@pytest.mark.parametrize(("key", "value"), [("memory", "1 GiB"), ("cpus", 1), ("pids", 99)])
def test_a_limit_is_enforced_or_refused_and_never_ignored(miraged, key, value):
    run = miraged.run("echo started", policy={"limits": {key: value}})
    if key in limits.available():
        assert any(entry.startswith(f"limits.{key}") for entry in run.events[0]["enforced"])
    else:
        assert (run.code, run.stdout, f"limits.{key}" in run.stderr) == (125, "", True)


# Each child takes a uid of its own, which a limit for each user would not count together.
FORK_30 = """
import os, resource, time
resource.setrlimit(resource.RLIMIT_NPROC, [resource.getrlimit(resource.RLIMIT_NPROC)[1]] * 2)
count = 1
try:
    while count < 30:
        ready, done = os.pipe()
        if not os.fork():
            os.setuid(count)
            os.closerange(0, 99)
            time.sleep(30)
            os._exit(0)
        os.close(done)
        os.read(ready, 1)
        count += 1
except BlockingIOError:
    pass
print(count)
"""


@pytest.mark.parametrize(("pids", "reached"), [(None, 30), (20, 20), (1, 1)])
def test_the_process_limit_counts_all_of_a_zone_s_users(miraged, tmp_path, pids, reached):
    policy = {"limits": {"pids": pids} if pids else {}}
    options = "--user=root", f"--mount={tmp_path}:/m:rw"  # A mount's idmap is a namespace too.
    run = miraged.run(["python3", "-Sc", FORK_30], *options, policy=policy)
    assert run.stdout == f"{reached}\n"
    assert f"limits.pids: {pids or 8192}" in run.events[0]["enforced"]


def test_a_zone_s_commands_share_its_process_limit_and_its_neighbour_does_not(miraged):
    for name in ("full", "neighbour"):
        miraged.create(name, policy={"limits": {"pids": 3}})
    hold = "sleep 30 >/dev/null 2>&1 &"
    assert [miraged.exec("full", hold).returncode for _ in range(2)] == [0, 0]
    assert miraged.exec("full", hold).returncode != 0
    assert miraged.exec("neighbour", hold).returncode == 0
