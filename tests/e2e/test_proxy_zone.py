"""Packages through real proxy zones: apt-cacher-ng, Squid, and a proxy that misbehaves."""

import hashlib
import os
import random
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
import yaml

from tests.support import proxy as fixture
from tests.support.instance import select, until
from tests.support.upstream import Reply, Upstream

MIB = 1 << 20
PACKAGE = random.Random(1).randbytes(MIB + 17)
DIGEST = hashlib.sha256(PACKAGE).hexdigest()
MANUAL = (Path(__file__).parents[2] / "docs" / "gate.md").read_text()


@pytest.fixture
def upstream():
    with Upstream() as server:
        server.default = PACKAGE
        yield server


@pytest.fixture(params=["apt-cacher-ng", "squid"])
def honest(request, tmp_path):
    """Squid is set up just as the manual says."""
    if request.param == "apt-cacher-ng":
        return request.param
    (settings := tmp_path / "squid.conf").write_text(re.search("```squid(.*?)```", MANUAL, re.S)[1])
    proxy = yaml.safe_load(re.search("```yaml\n(proxy:.*?)```", MANUAL, re.S)[1])["proxy"]
    proxy["command"][-1] = str(settings)
    return proxy


def behaving(manner):
    return {"command": ["python3", fixture.__file__, "3142", manner], "port": 3142}


def policy(upstream, proxy="apt-cacher-ng", **more):
    repositories = [{"url": f"{upstream.url}/"}]
    return {"repositories": repositories, "hosts": upstream.hosts, "proxy": proxy, **more}


def fetch(upstream, name="a.deb", flags=""):
    return f"curl -fsS {flags} {upstream.url}/{name} | sha256sum | cut -c-64; "


def routes(run):
    records = run.records("http", zone="workload")
    return [record["route"] for record in records if record.get("stage") != "open"]


def troubles(run):
    records = run.records("http", zone="proxy")
    return run.records("alert") + [r for r in records if "proxy fault" in r.get("error", "")]


def states(run):
    return [record["state"] for record in run.records("state", zone="proxy")]


def test_a_package_is_fetched_once_and_shows_both_hops(miraged, upstream, honest):
    script = fetch(upstream, "@s%2fa+1.tgz") * 2 + fetch(upstream, "@s%2fa+1.tgz", "-r 1000-")
    run = miraged.run(script, policy=policy(upstream, honest))
    assert run.stdout.split() == [DIGEST, DIGEST, hashlib.sha256(PACKAGE[1000:]).hexdigest()]
    assert (troubles(run), routes(run)) == ([], ["proxy", "cache", "cache"])
    assert [record["sha256"] for record in run.records("http", zone="proxy")] == [DIGEST]
    assert upstream.targets == ["/@s%2Fa+1.tgz"]
    assert miraged.verify(run.bundle).returncode == 0


def test_25_downloads_at_once_succeed(miraged, upstream, honest):
    script = "".join(f"({fetch(upstream, f'{n % 9}.deb')}) & " for n in range(25)) + "wait; "
    run = miraged.run(script * 2, policy=policy(upstream, honest))
    assert (run.stdout.split(), troubles(run)) == ([DIGEST] * 50, [])
    assert "direct" not in routes(run)


def test_nothing_that_a_workload_or_upstream_does_frames_an_honest_proxy(miraged, upstream, honest):
    def broken():
        yield PACKAGE
        raise ConnectionError

    upstream.routes = {
        "/missing.deb": Reply(b"", 404),
        "/moved.deb": Reply(b"", 302, {"Location": "/a.deb"}),
        "/empty.deb": b"",
        "/chunked.deb": lambda _: Reply([PACKAGE[:5], PACKAGE[5:]]),
        "/broken.deb": lambda _: Reply(broken()),
        "/short.deb": lambda _: Reply(broken(), headers={"Content-Length": 2 * MIB}),
        "/large.deb": lambda _: Reply(
            [PACKAGE] * 30, headers={"Content-Length": 30 * len(PACKAGE)}
        ),
    }
    names = ["missing", "moved", "empty", "chunked", "broken", "short"]
    script = "".join(f"curl -fsLo /dev/null {upstream.url}/{name}.deb; echo $?; " for name in names)
    script += (
        f"for n in $(seq 10); do curl -s {upstream.url}/large.deb | head -c1 >/dev/null; done; "
    )
    run = miraged.run(script * 2 + fetch(upstream), policy=policy(upstream, honest))
    *codes, digest = run.stdout.split()
    assert [code == "0" for code in codes] == [False, True, True, True, False, False] * 2
    assert (digest, troubles(run), states(run)) == (DIGEST, [], ["started", "stopped"])


def test_a_file_evicted_from_the_cache_is_fetched_again_with_no_alert(miraged, upstream):
    miraged.create("evicting", policy=policy(upstream))
    miraged.exec("evicting", fetch(upstream))
    [cached] = miraged.state.glob("caches/own.*/**/*.deb")
    cached.unlink()
    assert miraged.exec("evicting", fetch(upstream)).stdout.strip() == DIGEST
    run = miraged.kill("evicting")
    assert (troubles(run), routes(run)) == ([], ["proxy", "proxy"])


def test_a_cached_file_that_was_altered_is_caught(miraged, upstream):
    miraged.create("altered", policy=policy(upstream))
    miraged.exec("altered", fetch(upstream))
    [cached] = miraged.state.glob("caches/own.*/**/*.deb")
    cached.write_bytes(PACKAGE[:-4] + b"note")
    assert miraged.exec("altered", fetch(upstream)).stdout.strip() == DIGEST
    until(lambda: not cached.exists())
    assert [alert["rule"] for alert in miraged.kill("altered").records("alert")] == [
        "proxy.altered_content"
    ]


@pytest.mark.parametrize("manner", fixture.LIES)
def test_a_liar_is_frozen_and_replaced_and_its_workload_goes_on(miraged, upstream, manner):
    miraged.create(manner, policy=policy(upstream, behaving(manner)))
    times = 2 if manner == "corrupts_its_cache" else 1
    assert miraged.exec(manner, fetch(upstream) * times).stdout.split() == [DIGEST] * times
    until(lambda: select(miraged.events(manner), "state", zone="proxy", state="stopped"))
    assert miraged.exec(manner, fetch(upstream)).stdout.split() == [DIGEST]
    run = miraged.kill(manner)
    alert = run.records("alert")[0]
    assert (alert["rule"], alert["severity"]) == (fixture.LIES[manner], "critical")
    assert states(run)[:4] == ["started", "frozen", "stopped", "started"]
    assert not run.records("state", zone="workload", state="frozen")
    assert set(upstream.targets) == {"/a.deb"} and fixture.NOTE not in str(upstream.requests)


def test_a_proxy_that_is_killed_is_a_fault_and_another_starts(miraged, upstream):
    proxy = behaving("honest")
    proxy["command"].append(mark := f"killed-{os.getpid()}")
    miraged.create("bereft", policy=policy(upstream, proxy))
    miraged.exec("bereft", fetch(upstream))
    found = subprocess.check_output(["pgrep", "-f", f"^python3 .* {mark}$"])
    os.kill(int(found), signal.SIGKILL)
    until(lambda: select(miraged.events("bereft"), "state", zone="proxy", state="stopped"))
    assert miraged.exec("bereft", fetch(upstream)).stdout.strip() == DIGEST
    run = miraged.kill("bereft")
    assert (run.records("alert"), routes(run)) == ([], ["proxy", "proxy"])


def test_a_proxy_that_will_not_start_reads_as_a_fault(miraged, upstream):
    run = miraged.run(
        fetch(upstream), policy=policy(upstream, {"command": ["false"], "port": 3142})
    )
    [fault] = troubles(run)
    assert (run.stdout.strip(), fault["verdict"]) == (DIGEST, "allow")
    assert "did not start" in fault["error"]


def test_a_group_s_cache_outlasts_its_members_and_the_daemon(instance, upstream, honest):
    shared, alone = policy(upstream, honest, group="team"), policy(upstream, honest)
    runs = []
    for each in (shared, shared, alone):
        instance.start()
        runs.append(instance.run(fetch(upstream), policy=each))
        instance.stop()
    assert [(run.stdout.strip(), troubles(run)) for run in runs] == [(DIGEST, [])] * 3
    assert [routes(run) for run in runs] == [["proxy"], ["cache"], ["proxy"]]
    assert len(upstream.requests) == 2


def test_a_new_gate_knows_what_the_cache_holds(instance, upstream):
    instance.start().create("lasting", policy=policy(upstream))
    instance.exec("lasting", fetch(upstream))
    os.kill(instance.child("miraged.gate"), signal.SIGKILL)
    assert instance.exec("lasting", fetch(upstream)).stdout.strip() == DIGEST
    run = instance.kill("lasting")
    assert (troubles(run), routes(run)[-1], len(upstream.requests)) == ([], "cache", 1)


def test_2_gib_pass_with_the_gate_s_memory_flat(instance, upstream):
    def peak():
        status = Path(f"/proc/{instance.child('miraged.gate')}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10

    size = 2048 * MIB
    upstream.default = lambda _: Reply([PACKAGE[:MIB]] * 2048, headers={"Content-Length": size})
    instance.start()
    before = peak()
    curl = "curl -fsS -o /dev/null -w '%{size_download} '"
    script = f"{curl} {upstream.url}/large; {curl} {upstream.url}/large.deb"
    run = instance.run(script, policy=policy(upstream))
    assert (run.stdout.split(), troubles(run)) == ([str(size)] * 2, [])
    assert routes(run) == ["direct", "proxy"] and peak() < before + 16 * MIB


def test_a_proxy_that_stalls_is_stopped_with_no_alert(instance, upstream):
    run = instance.run(fetch(upstream), policy=policy(upstream, behaving("stalls")))
    assert (run.stdout.strip(), routes(run), run.records("alert")) == (DIGEST, ["direct"], [])
    assert run.records("state", zone="proxy", state="stopped", cause="it stalled")


def test_apt_cacher_ng_waits_for_upstream_as_long_as_the_gate_does(instance, upstream):
    upstream.default = lambda _: time.sleep(19) or PACKAGE  # By default it gives up after 17 s.
    run = instance.run(fetch(upstream), policy=policy(upstream))
    assert (run.stdout.strip(), troubles(run), len(upstream.requests)) == (DIGEST, [], 1)
