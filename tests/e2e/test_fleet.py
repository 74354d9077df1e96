"""Real daemons, witnesses, a broker and a collector."""

import asyncio
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import yaml

from miraged.daemon import publishing
from miraged.evidence import state
from miraged.evidence.trust import Trust
from miraged.evidence.verify import verify
from miraged.fleet import broker
from miraged.fleet.settings import BrokerSettings
from tests.support.anchors import WitnessProcess
from tests.support.broker import CollectorProcess, Nats, example
from tests.support.evidence import Host, denial, miraged, trust_text
from tests.support.instance import Instance, until

DENIALS = "for n in 1 2 3; do getent hosts $n.example.test; sleep 0.2; done"


@pytest.fixture
def later():
    with ExitStack() as stack:
        yield stack.callback


@pytest.fixture
def nats(tmp_path, later):
    later((server := Nats(tmp_path / "nats")).kill)
    return server


@pytest.fixture
def member(tmp_path, nats, later):
    def make(number, **more):
        name = f"host{number}"
        text = nats.local(example("/etc/miraged/config.yaml")).replace("host1", name)
        host = Instance(tmp_path / name, **(settings := yaml.safe_load(text) | more))
        (host.state / "nats-password").write_text(f"\ufeff{name}{name}\r\n")
        host.settings, host.trust = settings, host.cli("trust", check=True).stdout
        later(host.close)
        return host

    return make


@pytest.fixture
def collect(tmp_path, nats, later):
    def start(*hosts, **settings):
        trusts = [host.trust for host in hosts]
        collector = CollectorProcess(tmp_path / "collector", nats, trusts, **settings)
        later(collector.stop)
        return collector

    return start


def assert_collected(collector, *hosts):
    runs = {run: host for host in hosts for run in state.kept_runs(host.state)}
    until(lambda: collector.bundles.keys() == runs.keys(), 40)
    for run, host in runs.items():
        kept, own = collector.bundles[run], state.run_folder(host.state, run)
        assert verify(kept, Trust.parse(host.trust), run).exit_code == 0
        assert (kept / "events.jsonl").read_bytes() == (own / "events.jsonl").read_bytes()
    return len(runs)


def test_three_hosts_that_witness_each_other_outlast_the_broker(
    member, collect, nats, tmp_path, later
):
    hosts = [member(number) for number in (1, 2, 3)]
    witnesses = []
    for host in hosts:
        others = [other.state for other in hosts if other is not host]
        witnesses.append(WitnessProcess(host.folder / "witness", f"w.{host.folder.name}", *others))
        later(witnesses[-1].kill)
    for host, own in zip(hosts, witnesses, strict=True):
        others = [witness for witness in witnesses if witness is not own]
        host.configure(**host.settings, witnesses={"servers": [w.setting for w in others]})
        host.trust = trust_text(host.state, [witness.key for witness in others])
        host.start()
    collector = collect(*hosts)

    def work():
        for host in hosts:
            host.exec("lasting", DENIALS)
            assert host.run("true").code == 0

    for host in hosts:
        host.create("lasting")
    work()
    until(lambda: len(collector.bundles) == 3)
    busy = [host.popen("exec", "lasting", "--", "sh", "-c", DENIALS) for host in hosts]
    nats.kill()
    work()
    assert len(collector.bundles) == 3
    for process in busy:
        process.communicate()
    hosts[0].clear()
    hosts[0].stop()
    hosts[0].start()
    nats.start()
    for host in hosts:
        host.clear()
    assert assert_collected(collector, *hosts) == 9
    assert set(collector.rules) == {"fleet.interrupted"}


def test_a_broker_that_lost_everything_and_a_killed_collector_are_refilled(member, collect, nats):
    collector = collect(host := member(1).start())
    host.run("true")
    assert_collected(collector, host)
    collector.process.kill()
    collector.process.wait()
    host.run(DENIALS)
    host.stop()
    nats.kill()
    shutil.rmtree(nats.folder / "js")
    nats.start()
    collector.start()
    host.start().run("true")
    assert assert_collected(collector, host) == 3
    assert collector.rules == []


def test_a_stream_that_was_made_again_is_read_from_its_start(member, collect, nats):
    async def make_again(stream):
        await stream.delete_stream("MIRAGED")
        await stream.add_stream(name="MIRAGED", subjects=["miraged.evidence.*"])

    collector = collect(host := member(1))
    host.run("true")
    assert_collected(collector, host)
    collector.stop()
    nats.use("collector", make_again)
    host.run("true")
    collector.start()
    assert (assert_collected(collector, host), collector.rules) == (2, [])


def test_no_header_from_one_host_keeps_the_collector_from_another(member, collect, nats):
    async def publish(stream):
        for header in (b"NATS/1.0\r\nStatus: 503\r\n\r\n", b"NATS/1.0 \xff\r\n\r\n", b"N"):
            sizes = len(header), len(header) + 1
            line = b"HPUB miraged.evidence.lab_host2 %d %d\r\n" % sizes
            await stream._nc._send_command(line + header + b"x\r\n")
        assert (await stream.publish("miraged.evidence.lab_host2", b"x")).seq == 4

    collector = collect(host := member(1))
    nats.use("host2", publish, "lab_host2")
    host.run("true")
    assert (assert_collected(collector, host), collector.rules) == (1, ["fleet.unknown_host"])


def test_a_collector_that_cannot_write_an_alert_keeps_trying(member, collect, nats):
    collector = collect(host := member(1))
    (collector.fleet / "alerts.jsonl").symlink_to("/dev/full")
    nats.kill()
    until(lambda: "fleet.interrupted" in collector.log)
    nats.start()
    until(lambda: collector.log.count("collecting") == 2)
    host.run("true")
    assert_collected(collector, host)


def test_forged_and_replayed_messages_and_then_silence_are_reported(member, collect, nats):
    collector = collect(host := member(1), silent_after=3)
    host.run("true")  # By a daemon that lasts only as long as the run.
    assert_collected(collector, host)
    genuine = nats.use("collector", lambda stream: stream.get_msg("MIRAGED", 1))
    for data in (genuine.data, genuine.data + b"x"):
        nats.use("collector", lambda stream, data=data: stream.publish(genuine.subject, data))
    until(lambda: set(collector.rules) == {"fleet.replayed", "fleet.forged", "fleet.silent"})
    assert_collected(collector, host)
    with pytest.raises(broker.FAULTS):
        nats.use("host2", lambda stream: stream.publish(genuine.subject, b"x"), "lab_host2")
    second = subprocess.run(collector.command, capture_output=True, text=True, check=False)
    assert (second.returncode, "another collector" in second.stderr) == (1, True)


def test_only_an_unprivileged_child_speaks_to_the_broker_and_it_is_replaced(member, collect):
    collector = collect(host := member(1).start())
    courier = host.child("miraged.fleet.courier")
    status = Path(f"/proc/{courier}/status").read_text()
    assert "Uid:\t0\t" not in status
    assert "CapEff:\t0000000000000000" in status
    subprocess.run(["kill", "-KILL", str(courier)], check=True)
    host.run("true")
    assert_collected(collector, host)


def test_a_long_outage_is_reported_once_and_a_large_log_then_arrives(
    nats, collect, tmp_path, monkeypatch
):
    monkeypatch.setattr(publishing, "ALERT_SECONDS", 0)
    monkeypatch.setattr(publishing, "RETRY_SECONDS", 0.05)
    host, warnings = Host(tmp_path / "host", origin="lab/host1"), []
    member = SimpleNamespace(state=host.state_dir, trust=host.trust_text)
    collector = collect(member)
    nats.kill()
    host.bundle(*map(denial, range(30_000)))
    settings = msgspec.convert(nats.settings("host1"), BrokerSettings)
    settings.servers.insert(0, "tls://127.0.0.1:1")  # A member of the cluster that stays down.

    async def publish():
        fleet = publishing.Publishing(host.store, settings, 65534, lambda *a: warnings.append(a))
        await fleet.start()
        await asyncio.to_thread(until, lambda: warnings)
        await asyncio.to_thread(nats.start)
        await asyncio.to_thread(assert_collected, collector, member)
        await fleet.close()

    asyncio.run(publish())
    assert [rule for rule, _ in warnings] == ["fleet.unreachable"]


def test_a_client_certificate_is_presented(nats):
    def make(stream):
        return stream.add_stream(name="any")

    certificate = nats.demand_certificates()
    with pytest.raises(broker.FAULTS):
        nats.use("collector", make)
    assert nats.use("collector", make, **certificate).config.name == "any"


def test_a_single_host_has_no_courier(instance):
    instance.start()
    with pytest.raises(subprocess.CalledProcessError):
        instance.child("miraged.fleet.courier")


def test_no_password_goes_to_a_broker_without_tls(member):
    heard = []
    with socket.create_server(("127.0.0.1", 0)) as plain:

        def greet():
            with plain.accept()[0] as peer:
                peer.sendall(b'INFO {"auth_required":true,"max_payload":1048576}\r\n')
                heard.append(peer.recv(4096))

        (thread := threading.Thread(target=greet, daemon=True)).start()
        host = member(1)
        host.settings["fleet"]["servers"] = [f"tls://127.0.0.1:{plain.getsockname()[1]}"]
        host.configure(**host.settings)
        assert host.start().run("true").code == 0
        thread.join(20)
    assert heard == [b""]


@pytest.mark.parametrize(
    ("change", "words"), [({"ca": ""}, "certificate verify"), ({"user": "host2"}, "Authorization")]
)
def test_a_wrong_authority_or_password_is_logged_and_stops_no_run(member, change, words):
    host = member(1)
    host.configure(**host.settings | {"fleet": host.settings["fleet"] | change})
    assert host.start().run("true").code == 0
    until(lambda: words in host.log)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"servers": ["nats://127.0.0.1:4222"]}, "tls://HOST:PORT"),
        ({"user": "", "password_file": ""}, "give `user`"),
        ({"certificate": "x"}, "needs `key`"),
        ({"password_file": "absent"}, "absent: No such file"),
        ({"ca": "collect.yaml"}, "cannot use"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, nats, change, words):
    (tmp_path / "trust").write_text(miraged("trust", "--state-dir", tmp_path / "h").stdout.decode())
    settings = {"broker": nats.settings("collector") | change, "trust": "trust"}
    (tmp_path / "collect.yaml").write_text(yaml.safe_dump(settings))
    done = miraged("collect", "--state-dir", tmp_path, "--config", tmp_path / "collect.yaml")
    assert (done.returncode, words in done.stderr.decode()) == (1, True), done.stderr
