"""Containers and the daemon's own life: its death, its successor, and `observe`."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from miraged.zones.cgroup import hierarchy
from tests.support.containers import FAR, ROUTER, hooks_on, waiting
from tests.support.instance import select, until


def test_with_the_daemon_dead_the_lease_lapses_and_the_next_adopts(instance, site, canary):
    box, audited = site.start(), site.start()
    before = box.state()
    allow = [{"cidr": FAR[4], "ports": [canary.port]}, {"url": "https://ok.example.test/"}]
    run = box.attach(instance.start(), {"allow": allow, "inbound": [8000]}).stdout.strip()
    audited.attach(instance, {"mode": "audit"})
    server = box.spawn("""
s = create_server(("", 8000)); print(); caller = s.accept()[0]
while True: caller.send(input().encode()); print()
""")
    server.stdout.readline()
    caller = socket.create_connection((box.address[4], 8000), 20)
    assert box.call(FAR[4], canary.port) == "hello"

    instance.stop(signal.SIGKILL)
    assert box.call(ROUTER[4], canary.port) == "PermissionError"
    until(lambda: box.call(FAR[4], canary.port, 1) == "PermissionError")
    print("held back", file=server.stdin)
    server.stdout.readline()
    caller.setblocking(False)
    assert waiting(caller) == []
    assert audited.call(ROUTER[4], canary.port) == "hello"

    assert instance.start().ps()[box.name]["run"] == run
    assert box.call(FAR[4], canary.port) == "hello"
    assert box.python("print(gethostbyname('ok.example.test'))").startswith("198.19.")
    assert until(lambda: waiting(caller)) == [b"held back"]
    assert [len(ids) for ids in hooks_on(box.cgroup)[2:]] == [1] * 7
    events = instance.events(box.name)
    assert select(events, "gap") and select(events, "socket", address=ROUTER[4])
    assert select(events, "socket", reason="lease_expired")
    assert select(events, "packet", reason="lease_expired")
    assert select(instance.events(audited.name), "socket", verdict="would_deny")
    instance.cli("detach", box.name, check=True)
    assert box.state() == before


def test_an_observed_cgroup_is_recorded_and_never_stopped(instance, site, canary):
    (tenant := site.cgroup / "tenants/web").mkdir(parents=True)
    instance.configure(observe=[f"{site.name}/tenants/*"])
    [name] = instance.start().ps()
    call = f"import socket; print(socket.create_connection({(FAR[4], canary.port)}).recv(9))"
    argv = [*site.joining(tenant), sys.executable, "-Sc", call]
    assert subprocess.run(argv, capture_output=True, check=True).stdout == b"b'hello'\n"
    for command in ("freeze", "kill", "detach"):
        assert "only observed" in instance.cli(command, name).stderr
    events = instance.events(name)
    assert (events[0]["enforced"], instance.ps()[name]["denied"]) == ([], 0)
    assert [(r["verdict"], r["address"]) for r in select(events, "socket")] == [("allow", FAR[4])]
    assert select(events, "exec", path=sys.executable)
    tenant.rmdir()
    until(lambda: select(instance.events(name), "end", cause="cgroup_gone"))

    box = site.start(parent="tenants")
    until(instance.ps)
    box.attach(instance)
    assert (list(instance.ps()), box.call(FAR[4], canary.port)) == ([box.name], "PermissionError")
    instance.cli("detach", box.name, check=True)
    until(instance.ps)
    instance.stop()
    assert not any(hooks_on(box.cgroup))


def test_cgroups_are_observed_up_to_16_deep_and_256_at_once(instance, site):
    above = len(site.cgroup.relative_to(hierarchy()).parts)
    deep = [site.cgroup / "/".join(name * (n - above)) for name, n in (("a", 16), ("b", 17))]
    for path in [*deep, *(site.cgroup / f"many/{number:03}" for number in range(256))]:
        path.mkdir(parents=True)
    patterns = [*(path.relative_to(site.cgroup) for path in deep), "many/*"]
    instance.configure(observe=[f"{site.name}/{pattern}" for pattern in patterns])
    names = [name.split("-")[1] for name in instance.start().ps()]
    instance.stop()
    assert sorted(names) == [*(f"{number:03}" for number in range(255)), "a"]
    assert "more than 16 levels deep" in instance.log and "256 cgroups are observed" in instance.log


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"watch": ["/"]}, "not a cgroup below the root"),
        ({"observe": ["a/../.."]}, "not a cgroup below the root"),
        ({"watch": ["/sys/fs/cgroup/a"]}, "without /sys/fs/cgroup"),
        ({"watch": ["a/*"]}, "with no *"),
        ({"watch": ["/a" * 17]}, "over 16 levels deep"),
    ],
)
def test_a_bad_cgroup_in_the_settings_is_an_error(instance, setting, words):
    instance.configure(**setting)
    assert words in instance.cli("daemon").stderr


def test_containers_attached_at_once_come_and_go_without_a_leak(instance, site):
    def descriptors():
        return len(os.listdir(f"/proc/{instance.daemon.pid}/fd"))

    def cycle():
        calls = [instance.popen("attach", "--pid", box.pid) for box in (*boxes, boxes[0])]
        runs = [run for call in calls if (run := call.communicate()[0].strip())]
        assert len(runs) == len(boxes)
        for run in runs:
            instance.cli("detach", run, check=True)

    instance.start()
    boxes = [site.start() for _ in range(3)]
    before = [box.state() for box in boxes]
    cycle()
    settled = descriptors()
    cycle()
    until(lambda: descriptors() <= settled)
    assert [box.state() for box in boxes] == before
