"""The gate as a real sandbox meets it, through the kernel's filters."""

import os
import signal
import subprocess
import threading

import pytest

from tests.support.instance import Instance, select, until
from tests.support.upstream import CA, TcpServer, Upstream

SECRET = "sk-0123456789abcdef"
WAYS = {"proxy variables": "", "no proxy variables": "--noproxy '*'"}


@pytest.fixture(scope="module")
def miraged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gate")
    (folder / "roots.pem").write_bytes(CA.certificate)
    instance = Instance(folder, extra_roots=[folder / "roots.pem"]).start()
    yield instance
    instance.close()


@pytest.fixture
def secure():
    with Upstream(https=True) as server:
        server.default = b"hello\n"
        yield server


def talk(host, port, words=b""):
    """A command that sends `words`, closes its half and prints the answer."""
    return (
        f"python3 -c \"import socket; s = socket.create_connection(('{host}', {port})); "
        f's.sendall({words!r}); s.shutdown(1); print(s.makefile().read())"'
    )


@pytest.mark.parametrize("https", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_curl_gets_what_is_allowed_and_is_told_why_not_the_rest(miraged, way, https):
    with Upstream(https=https) as server:
        server.default = b"hello\n"
        policy = {"allow": [{"url": f"{server.url}/ok"}], "hosts": server.hosts}
        run = miraged.run(f"curl -sS {WAYS[way]} {server.url}/ok {server.url}/no", policy=policy)
    assert run.stdout.startswith("hello\nmiraged: denied GET"), run.stderr
    assert f"- url: {server.url}/no" in run.stdout and server.targets == ["/ok"]
    assert [record["verdict"] for record in run.records("http")] == ["allow", "deny"]
    assert miraged.verify(run.bundle).returncode == 0


def test_dns_answers_allowed_names_alone_on_both_transports(miraged):
    names = "getent hosts ok.example.test; getent hosts note.example.test"
    policy = {"allow": [{"url": "https://ok.example.test/"}]}
    run = miraged.run(f"{names}; export RES_OPTIONS=use-vc; {names}", policy=policy)
    assert run.stdout.split() == ["198.19.0.1", "ok.example.test"] * 2
    for transport in ("udp", "tcp"):
        records = run.records("dns", transport=transport, qtype="A")
        assert [record["verdict"] for record in records] == ["allow", "deny"]


def test_the_secret_is_nowhere_in_the_sandbox_or_the_bundle(miraged, secure):
    (file := miraged.path("key")).write_text(SECRET + "\n")
    file.chmod(0o600)
    secure.default = lambda seen: f"key: {seen.headers['x-api-key']}\n".encode()
    credentials = {"header": "x-api-key", "file": str(file), "env": "API_KEY"}
    rule = {"url": f"{secure.url}/v1", "methods": ["POST"], "credentials": credentials}
    script = f'curl -sS -H "x-api-key: $API_KEY" -d hi {secure.url}/v1'
    script += f"; env; cat {file}; grep -rs sk-0 /etc /run /tmp"
    run = miraged.run(script, policy={"allow": [rule], "hosts": secure.hosts})
    assert secure.requests[0].headers["x-api-key"] == SECRET
    assert run.stdout.startswith("key: ***") and "API_KEY=" in run.stdout
    files = [path for path in [*run.bundle.rglob("*"), *miraged.state.rglob("*")] if path.is_file()]
    assert SECRET not in run.stdout + run.stderr
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize("way", WAYS)
def test_a_tunnel_shows_the_workload_upstream_s_own_certificate(miraged, secure, way):
    policy = {"allow": [{"tunnel": secure.authority}], "hosts": secure.hosts}
    script = f"cat >/tmp/ca; curl -sS {WAYS[way]} --cacert /tmp/ca {secure.url}/any"
    run = miraged.run(script, policy=policy, input=CA.certificate.decode())
    assert run.stdout == "hello\n", run.stderr
    assert [record["stage"] for record in run.records("tunnel")] == ["open", "close"]


def test_a_tcp_rule_opens_one_port(miraged):
    def echo(sock):
        sock.sendall(sock.recv(99).upper())

    with TcpServer(echo) as server, TcpServer(echo) as other:
        policy = {
            "allow": [{"tcp": f"db.example.test:{server.port}"}],
            "hosts": {"db.example.test": server.address},
        }
        commands = [talk("db.example.test", each.port, b"ping") for each in (server, other)]
        run = miraged.run("exec 2>&-; " + "; ".join(commands), policy=policy)
    assert (run.stdout, server.connections, other.connections) == ("PING\n", 1, 0)
    assert run.records("socket", verdict="deny", port=other.port)


def test_an_address_written_in_a_rule_can_be_dialled(miraged):
    """192.0.2.7 is on the test session's own loopback."""
    subprocess.run(["ip", "address", "add", "192.0.2.7/32", "dev", "lo"], check=True)
    with (
        TcpServer(lambda sock: sock.sendall(b"raw"), "192.0.2.7") as raw,
        Upstream("192.0.2.7", https=True, address="192.0.2.7") as web,
    ):
        web.default = b"web"
        rules = [{"tcp": f"192.0.2.7:{raw.port}"}, {"url": f"{web.url}/"}]
        script = "; ".join(f"curl -sS {flags} {web.url}/" for flags in WAYS.values())
        run = miraged.run(f"{talk(raw.address, raw.port)}; {script}", policy={"allow": rules})
    subprocess.run(["ip", "address", "del", "192.0.2.7/32", "dev", "lo"], check=True)
    assert run.stdout == "raw\nwebweb", run.stderr


def test_audit_mode_passes_and_records_but_keeps_the_host_closed(miraged, secure):
    script = f"curl -sS {secure.url}/a; curl -sS --noproxy '*' {secure.url}/b"
    script += f"; curl -sS --noproxy '' http://127.0.0.1:{secure.port}/c"
    run = miraged.run(script, policy={"mode": "audit", "hosts": secure.hosts})
    assert (secure.targets, secure.connections) == (["/a", "/b"], 1), run.stderr
    verdicts = [(record["verdict"], record["reason"]) for record in run.records("http")]
    assert verdicts == [("would_deny", "host_not_allowed")] * 2 + [("deny", "private_address")]


def test_a_stream_is_on_record_and_caps_hold_when_the_gate_is_killed(miraged, secure):
    over = threading.Event()
    secure.routes["/stream"] = lambda _: over.wait(20) and b"end"
    rule = {"url": f"{secure.url}/", "methods": ["GET", "POST"], "upload": 5000}
    miraged.create("lasting", policy={"allow": [rule], "hosts": secure.hosts})
    post = f"curl -sS -o /dev/null -w '%{{http_code}}' -d {'x' * 3000} {secure.url}/post"
    assert miraged.exec("lasting", post).stdout == "200"
    with miraged.popen("exec", "lasting", "--", "curl", "-s", f"{secure.url}/stream") as client:
        until(lambda: select(miraged.events("lasting"), "http", stage="open"))
        os.kill(miraged.child("miraged.gate"), signal.SIGKILL)
        assert client.wait() != 0
    over.set()
    assert miraged.exec("lasting", f"curl -sS {secure.url}/after").stdout == "hello\n"
    assert miraged.exec("lasting", post).stdout == "403"
    run = miraged.kill("lasting")
    assert run.records("gap", process="gate") and run.records("http", url=f"{secure.url}/stream")


MORE_THAN_ITS_PORTS = """
import socket
low, high = map(int, open("/proc/sys/net/ipv4/ip_local_port_range").read().split())
for _ in range(high - low + 100):
    with socket.socket() as sock:
        sock.connect(("198.18.0.1", 3128))
        sock.shutdown(socket.SHUT_WR)
        sock.recv(1)
"""


def test_a_client_that_closes_first_does_not_run_out_of_ports(miraged):
    run = miraged.run(["python3", "-Sc", MORE_THAN_ITS_PORTS])
    assert run.code == 0, run.stderr
