"""Nothing in a watched cgroup has a network until it is attached, with or without a daemon."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest

from miraged.containers import pause
from miraged.containers.watch import Watches
from tests.support.containers import FAR, Container, waiting
from tests.support.instance import until

RTMGRP_TC, RTM_NEWTFILTER = 8, 44
FRAME = "socket(AF_PACKET, SOCK_DGRAM).sendto(bytes(50), ('eth0', 0x88B5, 0, 0, bytes([255] * 6)))"
SEND_AT_ONCE = [
    "python3",
    "-IS",
    "-c",
    f"from socket import *; import time; {FRAME}; time.sleep(99)",
]


def no_raw(config):
    for held in config["process"]["capabilities"].values():
        held[:] = set(held) - {"CAP_NET_RAW"}


def stopped(box):
    return "T (stopped)" in Path(f"/proc/{box.pid}/status").read_text()


def barred(box):
    return "miraged_sent" in str(box.state())


@pytest.fixture
def tap(site):
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, 0) as sock:
        sock.bind(("bridge0", 0x88B5))
        yield sock


@pytest.fixture
def watching(instance, site):
    """Not yet started."""
    instance.configure(watch=[f"{site.name}/agents"])
    yield instance
    if instance.daemon:
        instance.clear()
        instance.stop()
    instance.configure()
    instance.start()
    assert not (instance.state / "watch").is_mount()


def test_a_watched_child_has_no_network_until_it_is_attached(watching, site, canary):
    send = f"socket(type=SOCK_DGRAM).sendto(b'out', {(FAR[4], canary.port)})"
    watching.start()
    box, elsewhere = site.start(parent="agents", edit=no_raw), site.start()
    assert (elsewhere.python(send), until(canary.datagrams)) == ("", [b"out"])
    assert box.python(send) == "PermissionError"
    until(lambda: box.name in watching.log)

    for policy in ({"allow": [{"cidr": FAR[4], "ports": [canary.port]}]}, {"mode": "audit"}):
        box.attach(watching, policy)
        assert box.call(FAR[4], canary.port) == "hello"
        watching.cli("detach", box.name, check=True)
        assert box.python(send) == "PermissionError"

    watching.stop(signal.SIGKILL)
    assert site.start(parent="agents", edit=no_raw).python(send) == "PermissionError"
    assert canary.datagrams() == []
    watching.configure()
    watching.start()
    assert box.call(FAR[4], canary.port) == "hello"


def test_one_that_could_send_raw_frames_does_not_run_even_with_no_daemon(watching, site, tap):
    watching.start().stop(signal.SIGKILL)
    site.start(command=SEND_AT_ONCE)
    assert len(until(lambda: waiting(tap))) == 1
    first, second = (site.start(parent="agents", command=SEND_AT_ONCE) for _ in range(2))
    until(lambda: stopped(first) and stopped(second))

    first.attach(watching.start(), {"mode": "audit"})
    assert len(until(lambda: waiting(tap))) == 1
    assert (first.python("print('runs')"), stopped(second)) == ("runs", True)
    watching.configure()
    watching.cli("reload", check=True)
    assert len(until(lambda: waiting(tap))) == 1


@pytest.mark.parametrize(
    "command", [["sleep", "99"], SEND_AT_ONCE], ids=["no handler", "a handler"]
)
def test_one_that_its_owner_stopped_stays_stopped(watching, site, command):
    watching.start()
    box = site.start(parent="agents", command=command)
    until(lambda: stopped(box))
    box.attach(watching, {"mode": "audit"})
    until(lambda: "nanosleep" in Path(f"/proc/{box.pid}/wchan").read_text())
    os.kill(box.pid, signal.SIGSTOP)
    until(lambda: stopped(box))

    watching.stop(signal.SIGKILL)
    paused = site.start(parent="agents", command=command)
    until(lambda: stopped(paused))
    watching.start().cli("reload", check=True)
    assert (stopped(box), stopped(paused)) == (True, True)
    watching.configure()
    watching.cli("reload", check=True)
    assert (stopped(box), stopped(paused)) == (True, False)


def test_a_daemon_that_dies_while_it_lifts_a_watch_leaves_none_paused(watching, site):
    watching.start().stop(signal.SIGKILL)
    box = site.start(parent="agents")
    until(lambda: stopped(box))
    with patch.object(pause, "resume", side_effect=SystemExit), pytest.raises(SystemExit):
        Watches(watching.state).keep(MagicMock(), set(), set())
    watching.configure()
    watching.start()
    until(lambda: not stopped(box))


def test_a_user_who_could_regain_the_capability_is_paused_too(watching, site):
    def as_a_user(config):
        config["process"]["user"] = {"uid": 1000, "gid": 1000}
        config["process"]["capabilities"] = {"bounding": ["CAP_NET_RAW"]}

    watching.start()
    box = site.start(parent="agents", edit=as_a_user)
    until(lambda: stopped(box))


def test_the_wrapper_starts_one_with_no_pause(watching, site):
    runtime = site.wrapper(watching.start())
    box = Container(site, parent="agents", runtime=runtime, command=["echo", "ran"])
    assert box.runc("run", "-b", box.bundle, box.name).stdout == "ran\n"


@contextlib.contextmanager
def flooding(box):
    code = f"import select\nprint()\nwhile not select.select([0], [], [], 0.001)[0]: {FRAME}"
    with box.spawn(code) as sender:
        sender.stdout.readline()
        yield


def test_one_that_was_running_is_barred_and_stays_so_through_a_detach(watching, site, tap):
    box = site.start(parent="agents")
    with flooding(box):
        until(lambda: waiting(tap))
        watching.start()
        waiting(tap)
        box.attach(watching)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as changes:
            changes.bind((0, RTMGRP_TC))
            watching.cli("detach", box.name, check=True)
            first = int.from_bytes(changes.recv(999)[4:6], sys.byteorder)
        assert (first, waiting(tap)) == (RTM_NEWTFILTER, [])


def test_doctor_tells_what_stands_in_the_way_of_removal_with_no_daemon(watching, site):
    def left():
        done = watching.cli("doctor", "--idle")
        assert done.returncode == bool(done.stdout)
        return done.stdout

    assert left() == ""
    watching.start().create("observed-by-name-only")
    watching.stop()
    assert "sandboxes (observed-by-name-only)" in left()
    assert f"watches {site.name}/agents" in left()
    (site.cgroup / "tenant").mkdir()
    watching.configure(observe=[f"{site.name}/tenant"])
    watching.start().kill("observed-by-name-only")
    assert (len(watching.ps()), left()) == (1, "")


def test_a_bar_that_is_removed_is_put_back(watching, site):
    watching.start()
    box = site.start(parent="agents", edit=no_raw)
    until(lambda: barred(box))
    subprocess.run(["tc", "filter", "del", "dev", box.link, "ingress"], check=True)
    until(lambda: barred(box), 10)
