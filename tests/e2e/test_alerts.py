"""Alerts, what they do, and where they go."""

import json
import os
import signal
import socket
import subprocess

import pytest

from tests.support.instance import select, until
from tests.support.upstream import Reply, Upstream

SCAN = "for port in $(seq {}); do curl -s --noproxy '*' 198.18.0.1:$((port + 5000)); done; true"
# The socket hooks let a zone use its own loopback, and this sends that out by the link instead.
STRAY_FRAME = [
    "python3",
    "-c",
    "from socket import *; s = socket(type=SOCK_DGRAM); s.setsockopt(SOL_SOCKET, SO_BINDTODEVICE, b'eth0'); s.sendto(b'x', ('127.0.0.9', 9))",  # noqa: E501
]


def alerts(instance, *flags):
    return json.loads(instance.cli("alerts", "--json", *flags, check=True).stdout)


def stray(instance, name):
    instance.exec(name, ["sh", "-c", '"$@" &', "-", *STRAY_FRAME])


def test_a_frame_that_got_past_the_socket_hooks_freezes_the_culprit_alone(instance):
    instance.start()
    for name in ("culprit", "neighbour"):
        instance.create(name)
    stray(instance, "culprit")
    until(lambda: instance.ps()["culprit"]["state"] == "frozen")
    assert instance.ps()["neighbour"]["state"] == "running"
    [alert] = alerts(instance)
    shown = instance.cli("alerts", "show", alert["id"], check=True).stdout
    for words in ("layer.bypassed", "culprit", "127.0.0.9:9", "freeze", "attempt to escape"):
        assert words in shown
    assert alert["id"] in instance.cli("top", "--once", check=True).stdout
    instance.cli("alerts", "ack", alert["id"], check=True)
    assert (alerts(instance), len(alerts(instance, "--all"))) == ([], 1)
    run = instance.kill("culprit")
    told = [r["type"] for r in run.events if r["type"] in ("packet", "alert", "state", "ack")]
    assert told == ["packet", "alert", "state", "ack"]
    assert instance.verify(run.bundle).returncode == 5
    assert instance.verify(instance.kill("neighbour").bundle).returncode == 0


def test_a_policy_can_kill_instead(miraged):
    run = miraged.run(
        ["sh", "-c", '"$@"; sleep 99', "-", *STRAY_FRAME], policy={"respond": {"critical": "kill"}}
    )
    assert (run.code, run.events[-1]["cause"]) == (137, "layer.bypassed")
    assert "critical alert layer.bypassed" in run.stderr


def test_what_ordinary_sockets_can_send_raises_no_alert(miraged):
    code = """
from socket import *
s = socket(type=SOCK_DGRAM)
s.sendto(bytes(3000), ("198.18.0.1", 53))
s.setsockopt(IPPROTO_IP, IP_ADD_MEMBERSHIP, inet_aton("224.0.0.251") + bytes(4))
s.connect(("198.18.0.2", 9))  # So the resolver's answer finds no socket, and causes an ICMP error.
s.sendto(bytes(12), ("198.18.0.1", 53))
import time; time.sleep(0.2)
"""
    run = miraged.run(["python3", "-c", code])
    assert {r["reason"] for r in run.records("packet")} == {"fragment", "multicast", "protocol"}
    assert run.records("alert") == []


def test_a_raised_denial_rate_itemises_what_the_default_only_counts(instance):
    flood = """import socket, time
s = socket.socket(type=socket.SOCK_DGRAM)
for n in range(2003): s.connect_ex(("198.18.0.1", 9)); time.sleep(0.0005 if n else 1.1)"""
    assert instance.run(["python3", "-Sc", flood]).records("suppressed", layer="kernel")
    instance.configure(denial_rate=100_000)
    assert len(instance.run(["python3", "-Sc", flood]).records("socket", port=9)) == 2003


def test_probing_is_a_warning_whose_repeats_are_folded(instance):
    assert instance.run("curl -s 'http://a.example.test/[1-150]'").records("alert") == []
    run = instance.run(SCAN.format(125))
    [alert] = alerts(instance)
    assert (alert["rule"], alert["severity"], alert["count"]) == ("probing", "warning", 3)
    assert {record["id"] for record in run.records("alert")} == {alert["id"]}
    assert (run.code, run.records("state")) == (0, [])
    instance.cli("alerts", "ack", alert["id"], check=True)
    assert alerts(instance) == []
    assert "no alert 'nope'" in instance.cli("alerts", "show", "nope").stderr


def test_a_webhook_that_is_down_holds_up_nothing_and_gets_the_alert_later(instance, tmp_path):
    (tmp_path / "token").write_text("sesame\r\n")
    with Upstream() as hook:
        hook.default = Reply(status=503)
        url = f"http://127.0.0.1:{hook.port}/in?x=1"
        instance.configure(webhook={"url": url, "token_file": tmp_path / "token"})
        instance.start().create("box")
        stray(instance, "box")
        until(lambda: instance.ps()["box"]["state"] == "frozen")
        until(lambda: "sink.webhook" in instance.cli("alerts").stdout)
        instance.stop(signal.SIGKILL)
        hook.default, hook.requests[:] = Reply(), []
        instance.start()
        until(lambda: len(hook.requests) == 2)
    request = hook.requests[0]
    assert (request.target, request.headers["authorization"]) == ("/in?x=1", "Bearer sesame")
    assert json.loads(request.body)["rule"] == "layer.bypassed"
    assert instance.kill("box").records("alert", rule="sink.webhook") == []


@pytest.fixture
def metrics(instance):
    with socket.create_server(("", 0)) as free:
        port = free.getsockname()[1]
    instance.start("--metrics", f"0.0.0.0:{port}")
    argv = ["curl", "-sm5", f"http://127.0.0.1:{port}/metrics"]
    return port, lambda: subprocess.run(argv, capture_output=True, text=True, check=False).stdout


def test_metrics_count_decisions_under_labels_that_no_agent_chooses(instance, metrics):
    _, scrape = metrics
    instance.create("box")
    instance.exec("box", "curl -s 'http://chosen[1-7].example.test/'")
    os.kill(instance.child("miraged.daemon.herald"), signal.SIGKILL)
    text = until(scrape)
    labels = 'reason="host_not_allowed",type="http",verdict="deny",zone="workload"'
    assert f"miraged_decisions_total{{{labels}}} 7.0" in text
    assert 'miraged_sandboxes{state="running"} 1.0' in text
    assert "chosen" not in text
    assert all(line.startswith(("# ", "miraged_")) for line in text.splitlines())


def test_no_policy_opens_the_metrics_to_a_sandbox(instance, metrics):
    port, scrape = metrics
    assert "miraged_" in until(scrape)
    with Upstream() as other:
        other.default = b"reached\n"
        urls = [f"http://{other.host}:{number}/" for number in (other.port, port)]
        policy = {"allow": [{"url": url} for url in urls], "hosts": other.hosts}
        run = instance.run(["curl", "-s", *urls], policy=policy)
    assert run.stdout.startswith("reached\n")
    assert "miraged_" not in run.stdout


def test_top_shows_an_agents_text_as_text(miraged):
    miraged.create("box")
    request = r"printf 'GET http://a.example.test/\033[2J HTTP/1.1\r\n\r\n'"
    miraged.exec("box", ["bash", "-c", f"exec 3<>/dev/tcp/198.18.0.1/3128; {request} >&3; cat <&3"])
    until(lambda: select(miraged.events("box"), "http"))
    shown = miraged.cli("top", check=True).stdout
    assert ("a.example.test" in shown, "\x1b" in shown) == (True, False)
