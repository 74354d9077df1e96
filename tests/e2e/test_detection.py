"""The detectors as an operator meets them: real sandboxes, the real sensor and the real analyst."""

import json
import os
import resource
import secrets
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from benchmarks.channels import link
from benchmarks.channels.scenes import Channel
from miraged.client import try_connect
from tests.support.instance import select, until
from tests.support.upstream import Upstream

SPIN = ["sh", "-c", "while :; do :; done"]


def analysts(instance):
    found = ["pgrep", "-P", str(instance.daemon.pid), "-f", "miraged.analyst"]
    return list(map(int, subprocess.run(found, capture_output=True, check=False).stdout.split()))


def perf_events(instance):
    fds = Path(f"/proc/{instance.daemon.pid}/fdinfo").iterdir()
    return subprocess.run(["grep", "-qs", "link_type:.perf", *fds], check=False).returncode == 0


@pytest.fixture
def started():
    processes = []
    yield processes.append
    for process in processes:
        process.kill()
        process.communicate()


def test_a_live_channel_is_caught_and_only_its_sender_is_frozen(instance, tmp_path, started):
    instance.start()
    fixtures = link.build(tmp_path / "fixtures")
    for name in ("sender", "receiver"):
        policy = {"respond": {"statistical": "freeze"}}
        instance.create(name, "--mount", f"{fixtures}:/fixtures", policy=policy)
    ends = link.Link(Channel("cpu", 50), 90, 1, time.time_ns() + 2 * 10**9)
    started(instance.popen("exec", "sender", "--", *ends.sender.split()))
    listen = ["stdbuf", "-oL", *ends.receiver.split()]
    started(receiver := instance.popen("exec", "receiver", "--", *listen))
    # On a loaded host, either may take many rounds of 50 bits.
    live = caught = False
    for first in range(0, 1750, 50):
        wrong, _ = ends.errors("".join(receiver.stdout.readline() for _ in range(50)), first)
        live |= wrong <= 12
        if instance.ps()["sender"]["state"] == "frozen":
            caught = bool(instance.cli("thaw", "sender", check=True))
        if live and caught:
            break
    assert (live, caught) == (True, True)
    sender, other = instance.kill("sender"), instance.kill("receiver")
    alert = next(each for each in sender.records("alert") if each["severity"] != "notice")
    assert alert["figures"]["symbol_ms"] == pytest.approx(50, rel=0.02) and alert["statistical"]
    assert "cpu time" in sender.events[0]["sensors"]
    assert {each["severity"] for each in other.records("alert")} <= {"notice"}
    assert not other.records("state", state="frozen")
    again = instance.cli("replay", sender.bundle, "--json")
    assert (again.returncode, json.loads(again.stdout)["culprit"]) == (1, "sender")


def test_sensing_starts_with_work_and_a_lost_analyst_is_recorded_and_replaced(instance, started):
    instance.start().create("box")
    time.sleep(1.2)
    assert not analysts(instance) and not perf_events(instance)
    started(instance.popen("exec", "box", "--", *SPIN))
    [first] = until(lambda: analysts(instance), 40)
    assert perf_events(instance)
    until(lambda: "Seccomp:\t2" in Path(f"/proc/{first}/status").read_text())
    status = Path(f"/proc/{first}/status").read_text()
    assert "Uid:\t0" not in status and "Threads:\t1\n" in status
    assert os.readlink(f"/proc/{first}/ns/net") != os.readlink("/proc/self/ns/net")
    os.kill(first, signal.SIGKILL)
    until(lambda: select(instance.events("box"), "coverage", cause="analyst_died"))
    until(lambda: select(instance.events("box"), "coverage")[-1]["state"] != "unwatched")
    [second] = analysts(instance)
    os.kill(second, signal.SIGSTOP)
    instance.cli("freeze", "box", check=True)
    until(lambda: select(instance.events("box"), "coverage", cause="analyst_stalled"))
    instance.kill("box")
    until(lambda: not perf_events(instance))


def test_a_leak_through_paths_freezes_its_sandbox_at_the_budget(miraged, started):
    with Upstream() as upstream:
        policy = {"repositories": [{"url": f"{upstream.url}/"}], "hosts": upstream.hosts}
        miraged.create("leaker", policy=policy)
        urls = [f"{upstream.url}/{secrets.token_hex(250)}" for _ in range(50)]
        started(miraged.popen("exec", "leaker", "--", "curl", "-s", *urls))
        until(lambda: miraged.ps()["leaker"]["state"] == "frozen")
        run = miraged.kill("leaker")
    assert len(upstream.targets) == 16_000 // 502
    assert run.records("alert", rule="information.budget", severity="critical", culprit="leaker")
    assert 500 * len(upstream.targets) < run.events[-1]["information"]["total"] <= 16_000


def test_a_dns_tunnel_client_in_a_sandbox_is_flagged_and_not_stopped(miraged):
    run = miraged.run("dns2tcpc -z t.example.test 198.18.0.1; echo went on")
    [alert] = run.records("alert", rule="dns.tunnel")
    assert (alert["severity"], alert["figures"]["domain"]) == ("warning", "example.test")
    assert run.stdout.endswith("went on\n")


def test_the_analyst_works_for_a_daemon_with_over_1024_descriptors(instance, started):
    """As one has with a hundred sandboxes."""
    instance.start().create("box")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    with ExitStack() as callers:
        for _ in range(1100):
            callers.callback(try_connect(instance.state).channel.close)
        started(instance.popen("exec", "box", "--", *SPIN))
        [first] = until(lambda: analysts(instance), 40)
        until(lambda: "Seccomp:\t2" in Path(f"/proc/{first}/status").read_text())
        time.sleep(1.5)
        assert analysts(instance) == [first]
