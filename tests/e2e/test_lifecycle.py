"""With no daemon up: one is started, shared, and gone again, and nothing is left behind."""

import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from miraged import control
from miraged.client import DaemonGoneError, try_connect
from miraged.errors import MiragedError
from miraged.paths import CACHE_DIR
from miraged.policy import loading, model
from tests.support.instance import MIRAGED, Instance, until
from tests.support.machine import DEMO_DATA, cgroups_of, leftovers, processes_with

WAIT = "--", "sh", "-c", "echo ready; read _; exit 3"


def test_nothing_is_left_when_run_returns(instance):
    with instance.popen("run", "--rootfs", DEMO_DATA / "root", *WAIT) as process:
        process.stdout.readline()
        cgroups = cgroups_of(instance)
        assert len(cgroups) >= 3
        process.communicate("\n")
    assert (process.returncode, leftovers(instance, cgroups)) == (3, [])
    assert instance.cli("ps").returncode == 1


def test_a_caller_that_is_hung_up_on_for_a_bad_message_loses_its_sandbox(instance):
    caller = try_connect(instance.start().state)
    create = control.Create(name="owned", policy=model.encode(loading.load(None)), owned=True)
    caller.call(create, control.Created)
    assert list(instance.ps()) == ["owned"]
    with pytest.raises(MiragedError):
        caller.call(control.Done(), control.Done)
    until(lambda: not instance.ps())
    caller.close()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_after_a_signal(instance, how):
    bundle = instance.path("bundle")
    script = "setsid sleep 98765 & echo ready; wait"
    with instance.popen("run", "--evidence", bundle, "--", "sh", "-c", script) as process:
        process.stdout.readline()
        cgroups = cgroups_of(instance)
        process.send_signal(how)
    until(lambda: not leftovers(instance, cgroups))
    assert not processes_with("sleep\0" + "98765")
    assert instance.verify(bundle).returncode == 0


def test_runs_that_start_together_share_one_daemon(instance):
    runs = [instance.popen("run", *WAIT) for _ in range(6)]
    for process in runs:
        process.stdout.readline()
    assert len(instance.ps()) == 6
    for process in runs:
        process.communicate("\n")
    assert {process.returncode for process in runs} == {3}
    assert (instance.log.count("event='ready'"), leftovers(instance)) == (1, [])


def test_a_state_folder_with_a_long_odd_path_works(tmp_path):
    instance = Instance(tmp_path / ("a, b:c " * 20))
    assert instance.run("echo ok", "--rootfs", DEMO_DATA / "root").stdout == "ok\n"


def test_a_tree_too_deep_to_name_is_removed(instance):
    code = "import os\nfor _ in range(3000): os.mkdir('d' * 9); os.chdir('d' * 9)"
    assert (instance.run(["python3", "-c", code]).code, leftovers(instance)) == (0, [])


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--", "no-such-command"], 127, "no-such-command: not found"),
        (["--", "/etc/passwd"], 126, "Permission denied"),
        ([], 125, "give a command"),
        (["--bogus", "--", "true"], 125, "--bogus"),
        (["--policy", "missing.yaml", "--", "true"], 125, "missing.yaml"),
        (["--mount", "/no/such:/m", "--", "true"], 125, "/no/such: it does not exist"),
        (["--mount", "/usr:m", "--", "true"], 125, "SRC:/DST"),
        (["--mount", "/usr:/m:wr", "--", "true"], 125, "SRC:/DST"),
        (["--mount", "/usr:/proc/x", "--", "true"], 125, "/proc"),
        (["--mount", "/usr/share:/usr/no/such", "--", "true"], 125, "/usr/no"),
        (["--mount", "/:/host", "--", "true"], 125, "signing key"),
        (["--rootfs", "/no/such", "--", "true"], 125, "not a folder"),
        (["--rootfs", DEMO_DATA / "root", "--user", "ghost", "--", "true"], 125, "no user 'ghost'"),
        (["--user", "70000", "--", "true"], 125, "65535"),
        (["--workdir", "/no/such", "--", "true"], 125, "cannot work in /no/such"),
        (["--name", "../x", "--", "true"], 125, "cannot name a sandbox"),
        (["--evidence", "/etc", "--", "true"], 125, "/etc"),
    ],
)
def test_a_failed_start_says_why_and_leaves_nothing(instance, flags, code, words):
    done = instance.cli("run", *flags)
    assert (done.returncode, done.stdout) == (code, "")
    assert words in done.stderr
    assert leftovers(instance) == []


def test_a_bad_policy_names_its_line(instance):
    run = instance.run("echo started", policy="version: 1\nalow: []\n")
    assert (run.code, run.stdout, run.stderr.count("\n")) == (125, "", 1)
    assert "policy.yaml:2" in run.stderr


def on_a_host_where(instance, change, *args):
    """In a mount namespace of its own, so that the change is to nothing else."""
    argv = ["unshare", "-m", "sh", "-c", f'{change} && exec "$@"', "-", MIRAGED, *args]
    return subprocess.run(argv, env=instance.env, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("umount -a -t cgroup2 -l", "cgroup v2 is not mounted"),
        ("mount -t tmpfs none /usr/lib/python3/dist-packages/bcc", "install python3-bpfcc"),
        ("mount -t tmpfs none /usr/include/linux", "install linux-libc-dev"),
        ("mount --bind /dev/null /usr/bin/bwrap", "install bubblewrap"),
        ("mount --bind /dev/null /bin/ip", "install iproute2"),
    ],
)
def test_a_host_that_lacks_something_starts_nothing(instance, change, words):
    done = on_a_host_where(instance, change, "run", "--", "echo", "started")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)
    assert words in done.stderr
    assert leftovers(instance) == []
    examined = on_a_host_where(instance, change, "doctor")
    assert (examined.returncode, words in examined.stdout) == (1, True)


def test_a_host_that_cannot_keep_compiled_programs_still_runs(instance):
    done = on_a_host_where(instance, "mount -r -t tmpfs none /run", "run", "--", "echo", "started")
    assert (done.returncode, done.stdout) == (0, "started\n")


def test_no_sandbox_can_write_the_compiled_programs(instance):
    assert instance.run("ls /x", "--mount", f"{CACHE_DIR}:/x").code == 0
    for source in (CACHE_DIR, CACHE_DIR.parent):
        run = instance.run("true", "--mount", f"{source}:/x:rw")
        assert (run.code, "holds code for the kernel" in run.stderr) == (125, True)


def test_a_service_that_failed_leaves_a_transient_daemon_alone_until_its_settings_change(instance):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = "--metrics", f"127.0.0.1:{taken.getsockname()[1]}"
        assert "in use" in instance.cli("daemon", *flags).stderr
        instance.create("box")
        transient = instance.daemon_pid()
        assert "keeps its place" in instance.cli("daemon", *flags).stderr
        assert instance.daemon_pid() == transient
    assert list(instance.start().ps()) == ["box"]


def test_a_daemon_whose_state_is_deleted_ends_its_sandboxes_and_stops(instance):
    with (instance.folder / "log").open("w+") as log:
        daemon = instance.popen("daemon", stderr=log)
        until(lambda: instance.daemon_pid() == daemon.pid)
        instance.create("box")
        cgroups = cgroups_of(instance)
        daemon.send_signal(signal.SIGSTOP)
        shutil.rmtree(instance.state)
        daemon.send_signal(signal.SIGCONT)
        assert daemon.wait(20) == 1
    said = Path(log.name).read_text()
    assert "was moved or deleted" in said and "Traceback" not in said, said
    assert len(cgroups) == 3 and leftovers(instance, cgroups) == []


def test_what_a_killed_daemon_was_deleting_is_deleted_by_the_next(instance):
    (instance.state / "trash/earlier/root").mkdir(parents=True)
    assert instance.run("mkdir -p a/b/c").code == 0
    assert leftovers(instance) == []


def test_doctor_passes_this_host(instance):
    assert "FAIL" not in instance.cli("doctor", check=True).stdout


@pytest.mark.parametrize("kilobytes", [4, 16, 64, 128])
def test_a_full_disk_starts_nothing(instance, kilobytes):
    change = f"mount -t tmpfs -o size={kilobytes}k,mode=700 none {instance.state}"
    done = on_a_host_where(instance, change, "run", "--", "echo", "started")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)
    assert "No space left" in done.stderr


def test_without_root_it_says_so(instance):
    drop = "import os, sys; from miraged.cli import main, run; os.setuid(65534); sys.exit(main())"
    argv = [MIRAGED.replace("bin/miraged", "bin/python"), "-c", drop, "run", "--", "true"]
    done = subprocess.run(argv, env=instance.env, capture_output=True, text=True, check=False)
    assert (done.returncode, "needs root" in done.stderr) == (125, True)


def test_in_a_state_folder_that_anyone_can_list_nothing_of_a_sandbox_can_be_read(instance):
    instance.state.chmod(0o755)
    instance.create("box")
    folders = [path for path in instance.state.iterdir() if path.is_dir()]
    assert {"keys", "sandboxes", "zones"} <= {folder.name for folder in folders}
    assert [folder for folder in folders if folder.stat().st_mode & 0o077] == []


def test_the_control_socket_is_roots_alone(instance):
    instance.start()
    assert (instance.state / "control.sock").stat().st_mode & 0o777 == 0o600
    assert "already up" in instance.cli("daemon").stderr


def test_a_request_that_comes_while_the_daemon_stops_is_left_to_the_next(instance):
    instance.start().create("box")
    caller, gate = try_connect(instance.state), instance.child("miraged.gate")
    os.kill(gate, signal.SIGSTOP)  # The daemon waits for it, half-way through its stop.
    instance.daemon.terminate()
    until(lambda: not (instance.state / control.SOCKET).exists())
    caller.channel.sock.settimeout(5)
    try:
        with pytest.raises(DaemonGoneError):
            caller.call(control.Kill("box", 7), control.Done)
    finally:
        os.kill(gate, signal.SIGCONT)
        caller.channel.close()
    assert instance.daemon.wait(20) == 0
    assert instance.start().kill("box").events[-1]["cause"] == "killed"
