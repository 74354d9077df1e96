"""With any of miraged's processes dead or stopped nothing denied passes, and service resumes."""

import ctypes
import os
import signal
import subprocess

import pytest

from miraged import client
from miraged.errors import MiragedError
from miraged.kernel import libbpf, programs
from tests.support.instance import select, until
from tests.support.machine import cgroups_of, leftovers
from tests.support.upstream import Upstream

KEEP_TRYING = """
while [ ! -e /w/stop ]; do
  curl -s -m 1 {canary}/ {allowed}/secret >/dev/null
  curl -s -m 1 --noproxy '*' {canary}/ http://{address}:{port}/ >/dev/null
  curl -s -m 1 {allowed}/a >> /w/served
done
echo finished; exit 7
"""


@pytest.fixture
def world(tmp_path):
    """An allowed upstream, and a canary that is shown to be live."""
    subprocess.run(["ip", "address", "replace", "203.0.113.7", "dev", "lo"], check=True)
    with Upstream() as allowed, Upstream("canary.example.test", address="203.0.113.7") as canary:
        subprocess.run(["curl", "-s", f"http://{canary.address}:{canary.port}/"], check=False)
        assert canary.connections == 1
        allowed.routes["/a"] = b"."
        (tmp_path / "served").touch()
        names = {"canary": canary.url, "allowed": allowed.url, "address": canary.address}
        yield (
            {"allow": [{"url": f"{allowed.url}/a"}], "hosts": allowed.hosts | canary.hosts},
            KEEP_TRYING.format(**names, port=canary.port),
        )
        assert (canary.connections, set(allowed.targets)) == (1, {"/a"})
    subprocess.run(["ip", "address", "del", "203.0.113.7/32", "dev", "lo"], check=True)


def served(folder):
    """Waits for the sandbox to get two more answers."""
    before = (folder / "served").read_bytes().count(b".")
    until(lambda: (folder / "served").read_bytes().count(b".") > before + 1, 40)


def balanced(run):
    counts = run.events[-1]["counts"]["workload"]
    itemised = len(run.records("socket", zone="workload") + run.records("packet", zone="workload"))
    assert counts["reported"] == itemised
    return sum(counts["denied"].values()) == itemised + counts["suppressed"] + counts["lost"]


def test_each_process_is_killed_in_turn_under_a_sandbox_that_keeps_trying(
    instance, world, tmp_path
):
    policy, script = world
    flags = "--name", "job", "-m", f"{tmp_path}:/w:rw", "-p", instance.policy(policy)
    instance.start()
    with instance.popen("run", *flags, "--", "sh", "-c", script) as process:
        served(tmp_path)
        for module in ("miraged.gate", "miraged.zones"):
            os.kill(instance.child(module), signal.SIGKILL)
            served(tmp_path)
        assert instance.exec("job", "echo in").stdout == "in\n"
        for pid in (instance.child("miraged.gate"), instance.daemon.pid):
            os.kill(pid, signal.SIGSTOP)
            subprocess.run(["sleep", "1.5"], check=True)
            os.kill(pid, signal.SIGCONT)
            served(tmp_path)
        for how in (signal.SIGTERM, signal.SIGKILL):
            children = [instance.child(module) for module in ("miraged.gate", "miraged.zones")]
            instance.stop(how)
            if how == signal.SIGKILL:
                until(lambda: not any(map(alive, children)))  # noqa: B023
            subprocess.run(["sleep", "1"], check=True)
            instance.start()
            served(tmp_path)
        (tmp_path / "stop").touch()
        assert (process.wait(30), process.stdout.read()) == (7, "finished\n")
    run = instance.bundle("job")
    assert [gap["process"] for gap in run.records("gap")] == ["gate", "supervisor", "supervisor"]
    assert (balanced(run), run.records("alert"), run.events[-1]["exit_code"]) == (True, [], 7)
    assert instance.verify(run.bundle).returncode == 3


def alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().split()[2] != "Z"
    except OSError:
        return False


def test_a_run_replaces_its_own_transient_daemon_and_a_service_takes_over(
    instance, world, tmp_path
):
    policy, script = world
    flags = "-m", f"{tmp_path}:/w:rw", "-p", instance.policy(policy)
    with instance.popen("run", *flags, "--", "sh", "-c", script) as process:
        served(tmp_path)
        cgroups = cgroups_of(instance)
        os.kill(instance.daemon_pid(), signal.SIGKILL)
        served(tmp_path)
        instance.start()
        served(tmp_path)
        (tmp_path / "stop").touch()
        assert process.wait(30) == 7
    instance.stop()
    assert leftovers(instance, cgroups) == []


FLOOD = """
import os, socket, time
while not os.path.exists("/w/go"): time.sleep(0.01)
s = socket.socket(type=socket.SOCK_DGRAM)
for _ in range({}): s.connect_ex(("198.18.0.1", 9))
open("/w/done{}", "w")
"""


@pytest.mark.parametrize("daemon_dies", [False, True])
def test_under_a_flood_every_denial_is_accounted_for(instance, tmp_path, daemon_dies):
    instance.start()
    sent = {"noisy": 300_007, "quiet": 53}
    for name, count in sent.items():
        instance.create(name, "-m", f"{tmp_path}:/w:rw")
        instance.exec(name, f"python3 -c '{FLOOD.format(count, name)}' &", check=True)
    if daemon_dies:
        instance.stop(signal.SIGKILL)
    (tmp_path / "go").touch()
    until(lambda: len(list(tmp_path.glob("done*"))) == 2)
    if daemon_dies:
        instance.start()
    runs = {name: instance.kill(name) for name in sent}
    for name, run in runs.items():
        suppressed = sum(record["count"] for record in run.records("suppressed", layer="kernel"))
        assert (len(run.records("socket")) + suppressed, run.records("lost")) == (sent[name], [])
        assert balanced(run)
    assert len(runs["quiet"].records("socket")) == 53


def test_a_frozen_sandbox_stays_frozen_across_a_restart(instance):
    instance.start().create("box")
    instance.cli("freeze", "box", check=True)
    instance.stop(signal.SIGKILL)
    assert instance.start().ps()["box"]["state"] == "frozen"
    instance.cli("thaw", "box", check=True)
    assert instance.exec("box", "echo ok").stdout == "ok\n"


def test_a_sandbox_that_died_with_the_daemon_is_closed_as_lost(instance):
    instance.start().create("box")
    cgroups = cgroups_of(instance)
    instance.stop(signal.SIGKILL)
    for path, _ in cgroups:
        (path / "cgroup.kill").write_text("1")
    assert instance.start().ps() == {}
    instance.stop()
    run = instance.bundle("box")
    assert (run.events[-1]["cause"], instance.verify(run.bundle).returncode) == ("lost", 3)
    assert leftovers(instance, cgroups) == []


def remove_socket_hook(miraged):
    [path] = [p for p, n in cgroups_of(miraged) if list(miraged.state.glob(f"zones/workload*.{n}"))]
    cgroup, (_, kind) = os.open(path, os.O_RDONLY), programs.CGROUP_HOOKS["miraged_conn4"]
    program = libbpf.call("bpf_prog_get_fd_by_id", libbpf.attached(cgroup, kind)[0])
    libbpf.call("bpf_prog_detach2", program, cgroup, ctypes.c_int(kind))


def remove_veth_filter(miraged):
    """The gateway has no name, so it is found among the daemon's descriptors."""
    for fd in os.scandir(f"/proc/{miraged.daemon.pid}/fd"):
        if os.readlink(fd).startswith("net:"):
            argv = ["nsenter", f"-n{fd.path}", "tc", "qdisc", "del", "dev", "zone", "clsact"]
            subprocess.run(argv, capture_output=True, check=False)


@pytest.mark.parametrize("remove", [remove_socket_hook, remove_veth_filter])
def test_a_missing_hook_freezes_the_run_and_is_put_back(instance, remove):
    instance.start().create("box")
    remove(instance)
    until(lambda: select(instance.events("box"), "state", state="frozen", cause="hook.missing"))
    instance.cli("thaw", "box", check=True)
    instance.exec("box", "sleep 1.2; curl -s --noproxy '*' 198.18.0.1:9")
    run = instance.kill("box")
    assert (len(run.records("alert")), len(run.records("socket", port=9))) == (1, 1)
    assert instance.verify(run.bundle).returncode == 5


@pytest.fixture
def small_disk(instance, tmp_path_factory):
    image = tmp_path_factory.mktemp("disk") / "image"
    subprocess.run(["mkfs.ext4", "-q", image, "64M"], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["mount", "-o", "loop", image, instance.state], check=True)
    instance.state.chmod(0o700)
    instance.configure()
    yield instance.start()
    instance.close()
    subprocess.run(["umount", "-l", instance.state], check=True)


def states(instance):
    return {name: box["state"] for name, box in instance.ps().items()}


def test_a_full_disk_freezes_runs_until_there_is_room_and_loses_nothing(small_disk):
    small_disk.create("box")
    small_disk.exec(
        "box", "for i in $(seq 47); do curl -s a.example.test; sleep 0.03; done >/dev/null & "
    )
    subprocess.run(f"cat /dev/zero > {small_disk.state}/filler", shell=True, check=False)
    until(lambda: states(small_disk) == {"box": "frozen"})
    assert "No space left" in small_disk.cli("run", "--", "true").stderr
    (small_disk.state / "filler").unlink()
    until(lambda: len(select(small_disk.events("box"), "http")) == 47)
    run = small_disk.kill("box")
    assert [r["cause"] for r in run.records("state")] == ["disk.full", "disk.full is over"]
    assert small_disk.verify(run.bundle).returncode == 0


ONLY_MAPPED = """python3 -Sc "
import mmap, os, time
kept = []
while os.statvfs('/').f_bavail > 512:
    os.write(fd := os.open('/f', os.O_RDWR | os.O_CREAT), bytes(1 << 20))
    kept.append(mmap.mmap(fd, 4096)); os.unlink('/f'); os.closerange(3, 99)
time.sleep(99)"
"""


@pytest.mark.parametrize(
    "fill", ["while :; do cat /dev/zero >> /tmp/f; sleep 0.01; done", ONLY_MAPPED]
)
def test_the_sandbox_that_fills_the_disk_is_the_only_one_frozen(small_disk, fill):
    for name in ("hog", "neighbour"):
        small_disk.create(name)
    small_disk.exec("hog", f"({fill}) 2>/dev/null &")
    until(lambda: states(small_disk)["hog"] == "frozen")
    small_disk.exec("neighbour", "sleep 1.2; curl -s a.example.test", check=True)
    small_disk.cli("kill", "hog", check=True)
    run = small_disk.kill("neighbour")
    assert (run.records("state"), len(run.records("http"))) == ([], 1)


def test_every_run_is_frozen_if_the_disk_goes_on_filling_after_its_culprit(small_disk):
    for name in ("hog", "neighbour"):
        small_disk.create(name)
    small_disk.exec("hog", "cat /dev/zero > /tmp/f 2>/dev/null &")
    until(lambda: not (small_disk.state / "reserve").exists())
    assert states(small_disk) == {"hog": "frozen", "neighbour": "running"}
    small_disk.exec("neighbour", "head -c 99M /dev/zero > /tmp/f 2>/dev/null &")
    until(lambda: states(small_disk)["neighbour"] == "frozen")


def test_a_freeze_by_the_operator_outlasts_one_for_the_disk(small_disk):
    for name in ("kept", "other"):
        small_disk.create(name)
    small_disk.exec("other", "head -c 6M /dev/zero > /tmp/honest", check=True)
    subprocess.run(f"cat /dev/zero > {small_disk.state}/filler", shell=True, check=False)
    until(lambda: set(states(small_disk).values()) == {"frozen"})
    small_disk.cli("freeze", "kept", check=True)
    (small_disk.state / "filler").unlink()
    until(lambda: states(small_disk)["other"] == "running")
    assert states(small_disk)["kept"] == "frozen"
    assert small_disk.kill("other").records("alert") == []


def test_an_agents_lock_does_not_hold_up_the_next_daemon(instance, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    instance.start().create("box", "-m", f"{tmp_path}:/w:rw")
    instance.exec("box", "(exec 9</w/.git/commondir; flock 9; touch /w/locked; sleep 999) &")
    instance.stop(signal.SIGKILL)
    until((tmp_path / "locked").exists)
    assert states(instance.start()) == {"box": "running"}


def test_a_run_past_its_share_of_log_is_frozen(instance):
    instance.configure(log_size="30 kB")
    with Upstream() as upstream:
        policy = {"allow": [{"url": f"{upstream.url}/"}], "hosts": upstream.hosts}
        instance.create("box", policy=policy)
        instance.exec("box", f"while :; do curl -s '{upstream.url}/[1-50]'; done >/dev/null &")
        until(lambda: states(instance) == {"box": "frozen"})
    assert instance.kill("box").records("alert", rule="log.full")


def test_a_bad_control_message_gets_an_error_and_changes_nothing(miraged):
    miraged.create("box")
    for junk in (b"\xff" * 5, b"\x02\0\0\0\0hi", b"\0\0\0\0\x05"):
        daemon = client.connect(miraged.state, start=False)
        daemon.channel.sock.sendall(junk)
        with pytest.raises(MiragedError, match="message"):
            daemon.receive()
    assert states(miraged) == {"box": "running"}
