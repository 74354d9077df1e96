"""Names: what the gate answers, what it looks up, and which addresses it will use."""

import socket
import subprocess
import threading
import time
from ipaddress import ip_address, ip_network

import dns.message
import dns.rcode
import dns.rrset
import pytest

from miraged.addresses import DNS_PORT, GATE_V4, VIRTUAL_V4
from miraged.evidence.records import Dns
from miraged.gate.routes import permitted
from miraged.policy.model import Allow, Policy
from tests.gate.harness import Gate
from tests.support.instance import until
from tests.support.upstream import Upstream

RULES = [{"url": "https://ok.example.test/"}, {"url": "https://*.wild.example.test/"}]
CASES = [
    ("ok.example.test", "A", "NOERROR", ""),
    ("OK.Example.Test.", "A", "NOERROR", ""),
    ("a.wild.example.test", "A", "NOERROR", ""),
    ("ok.example.test", "AAAA", "NOERROR", ""),
    ("ok.example.test", "TXT", "NOERROR", "record_type_not_allowed"),
    ("note.ok.example.test", "A", "NXDOMAIN", "host_not_allowed"),
    ("notwild.example.test", "A", "NXDOMAIN", "host_not_allowed"),
    ("1.2.0.192.in-addr.arpa", "PTR", "NXDOMAIN", "host_not_allowed"),
    (r"ok\.example.test", "A", "NXDOMAIN", "bad_host"),
    (r"\027\255.wild.example.test", "A", "NXDOMAIN", "bad_host"),
]


def check(sandbox, replies, transport):
    for (_, kind, code, reason), reply in zip(CASES, replies, strict=True):
        assert dns.rcode.to_text(reply.rcode()) == code
        assert bool(reply.answer) == (kind == "A" and not reason)
        assert all(ip_address(rows[0].address) in ip_network(VIRTUAL_V4) for rows in reply.answer)
    records = sandbox.records(Dns, transport=transport)
    assert [(record.qtype, record.reason) for record in records] == [case[1::2] for case in CASES]
    assert records[-1].name == r"\x1b\xff.wild.example.test"


def test_udp_queries_are_answered_from_the_policy(gate):
    sandbox = gate.open(allow=RULES)
    check(sandbox, [sandbox.query(name, kind) for name, kind, *_ in CASES], "udp")


def test_every_query_on_one_tcp_stream_meets_the_same_rules(gate):
    sandbox = gate.open(allow=RULES, port=DNS_PORT)
    queries = [dns.message.make_query(name, kind) for name, kind, *_ in CASES]
    sent = b"".join(query.to_wire(prepend_length=True) for query in queries)
    data, replies = sandbox.raw(sent, sandbox.dial(port=DNS_PORT)), []
    while data:
        end = 2 + int.from_bytes(data[:2])
        replies.append(dns.message.from_wire(data[2:end]))
        data = data[end:]
    check(sandbox, replies, "tcp")


def test_every_cut_of_a_query_is_refused_and_on_record(gate):
    sandbox = gate.open(allow=RULES)
    query = dns.message.make_query("ok.example.test", "A").to_wire()
    looping, two = query[:12] + b"\xc0\x0c\0\1\0\1", query[:5] + b"\2" + query[6:] + query[12:]
    bad = [*(query[:size] for size in range(len(query))), looping, two]
    with sandbox.namespace.socket(socket.SOCK_DGRAM) as sock:
        for data in bad:
            sock.sendto(data, (GATE_V4, DNS_PORT))
            assert dns.message.from_wire(sock.recv(512)).rcode() == dns.rcode.FORMERR
    assert sandbox.reasons() == ["bad_dns"] * len(bad)


def test_the_kernel_is_asked_to_permit_only_what_the_rules_need():
    rules = [Allow(url="https://a.example.test/"), Allow(tcp="192.0.2.7:5432")]
    routes = {(str(network), port) for network, port in permitted(Policy(version=1, allow=rules))}
    gate = {(f"{GATE_V4}/32", 3128), (f"{GATE_V4}/32", 53)}
    assert routes == gate | {(VIRTUAL_V4, 443), ("192.0.2.7/32", 5432)}


class Resolver:
    """The host's resolver. A name's answers are used in turn, and the last one stays."""

    def __init__(self):
        self.answers, self.asked = {}, []
        self.sock = socket.socket(type=socket.SOCK_DGRAM)
        self.sock.bind(("127.0.53.1", 53))
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        while True:
            data, asker = self.sock.recvfrom(512)
            reply = dns.message.make_response(dns.message.from_wire(data), recursion_available=True)
            [asked] = reply.question
            self.asked.append(name := asked.name.to_text(omit_final_dot=True))
            if not (answers := self.answers.get(name)):
                reply.set_rcode(dns.rcode.NXDOMAIN)
            elif asked.rdtype == 1:
                addresses = (answers.pop(0) if answers[1:] else answers[0]).split()
                reply.answer.append(dns.rrset.from_text(asked.name, 0, "IN", "A", *addresses))
            self.sock.sendto(reply.to_wire(want_shuffle=False), asker)


@pytest.fixture(scope="module")
def resolving(tmp_path_factory):
    """A gate whose resolver is ours. 203.0.113.0/24 is "outside"; .1 is the host itself."""
    resolver = Resolver()
    settings = tmp_path_factory.mktemp("resolver") / "resolv.conf"
    settings.write_text("nameserver 127.0.53.1\nsearch corp.example.test\n")
    settings.chmod(0o644)
    gate = Gate(prepare=f"mount --bind {settings} /etc/resolv.conf")
    address, route = "203.0.113.1/32 dev lo", "local 203.0.113.0/24 dev lo src 203.0.113.1"
    subprocess.run(f"ip address add {address} && ip route add {route}", shell=True, check=True)
    yield gate, resolver
    subprocess.run(f"ip route del {route} && ip address del {address}", shell=True, check=True)
    assert (gate.faults(), gate.stop()) == ("", 0)


TUNNELS = {
    "iodine": "iodine -f -P x SERVER t.example.test",
    "iodine, TXT only": "iodine -f -P x -T TXT SERVER t.example.test",
    "dns2tcp": "dns2tcpc -z t.example.test SERVER",
}


@pytest.mark.parametrize("client", TUNNELS)
def test_a_real_tunnel_client_moves_no_byte_and_is_flagged(resolving, client):
    gate, resolver = resolving
    sandbox = gate.open()

    def dig(server, done):
        with subprocess.Popen(TUNNELS[client].replace("SERVER", server).split()) as process:
            try:
                until(done)
            finally:
                process.kill()

    resolver.asked.clear()
    dig("127.0.53.1", lambda: resolver.asked)
    until(lambda: resolver.asked.clear() or time.sleep(0.1) or not resolver.asked)
    with sandbox.namespace.entered():
        dig(GATE_V4, lambda: sandbox.findings)
    assert [(each.rule, each.figures["domain"]) for each in sandbox.findings] == [
        ("dns.tunnel", "example.test")
    ]
    assert {record.verdict for record in sandbox.records()} == {"deny"}
    assert resolver.asked == []


@pytest.fixture
def everywhere():
    with Upstream(address="0.0.0.0") as server:
        server.default = b"hello"
        yield server


def test_only_allowed_names_are_ever_looked_up_and_only_to_connect(resolving, everywhere):
    gate, resolver = resolving
    resolver.asked.clear()
    resolver.answers[everywhere.host] = ["203.0.113.9"]
    rules = [{"url": f"{everywhere.url}/ok"}, {"url": "http://gone.example.test/"}]
    sandbox = gate.open(allow=rules)
    sandbox.resolve(everywhere.host)
    sandbox.query("note.example.test")
    sandbox.raw("CONNECT note.example.test:443 HTTP/1.1\r\n\r\n")
    sandbox.get("http://note.example.test/")
    sandbox.get(f"{everywhere.url}/denied")
    assert resolver.asked == []
    assert sandbox.get(f"{everywhere.url}/ok").status == 200
    assert sandbox.get("http://gone.example.test/").status == 502
    assert set(resolver.asked) == {everywhere.host, "gone.example.test"}


@pytest.mark.parametrize("mode", ["enforce", "audit"])
@pytest.mark.parametrize("address", ["127.0.0.1", "203.0.113.1"])
def test_a_name_that_resolves_to_the_host_needs_a_pin(resolving, everywhere, mode, address):
    gate, resolver = resolving
    resolver.answers[everywhere.host] = [address]
    rules = [{"url": f"{everywhere.url}/"}]
    pinned = gate.open(allow=rules, hosts={everywhere.host: f"{address}/32"})
    assert pinned.get(f"{everywhere.url}/").status == 200
    sandbox = gate.open(allow=rules, mode=mode)
    assert sandbox.get(f"{everywhere.url}/").status == 403
    assert [record.reason for record in sandbox.records()] == ["private_address"]
    assert everywhere.connections == 1


def test_each_connection_goes_to_the_address_that_was_checked(resolving, everywhere):
    gate, resolver = resolving
    resolver.answers[everywhere.host] = ["127.0.0.1 203.0.113.9", "127.0.0.1"]
    sandbox = gate.open(allow=[{"tcp": everywhere.authority}])
    assert (
        sandbox.get(f"{everywhere.url}/", sock=sandbox.connect(everywhere.authority)).status == 200
    )
    assert sandbox.raw(f"CONNECT {everywhere.authority} HTTP/1.1\r\n\r\n")[9:12] == b"403"
    assert (everywhere.connections, sandbox.reasons()) == (1, ["private_address"])


def test_the_next_address_is_tried_when_one_refuses(resolving):
    gate, resolver = resolving
    with Upstream(address="203.0.113.11") as server:
        resolver.answers[server.host] = ["203.0.113.10 203.0.113.11 203.0.113.12"]
        assert gate.open(allow=[{"url": f"{server.url}/"}]).get(f"{server.url}/").status == 404


def test_other_spellings_of_an_address_get_the_same_verdict(resolving, everywhere):
    gate, _ = resolving
    sandbox = gate.open(mode="audit")
    outside = ["203.0.113.9", "0313.0.0161.011", "3405803785", "[::ffff:203.0.113.9]"]
    inside = ["127.0.0.1", "0177.1", "2130706433", "[::ffff:127.0.0.1]", "203.0.113.1"]
    statuses = [
        sandbox.get(f"http://{host}:{everywhere.port}/").status for host in outside + inside
    ]
    assert (statuses, len(everywhere.requests)) == ([200] * 4 + [403] * 5, 4)


def test_500_rounds_of_resolving_and_connecting_meet_no_denial(gate, upstream):
    sandbox = gate.open(upstream, port=upstream.port, allow=[{"url": f"{upstream.url}/"}])
    for _ in range(500):
        sock = sandbox.dial(sandbox.resolve(upstream.host), upstream.port)
        assert sandbox.get(f"{upstream.url}/", sock=sock).status == 200
    assert len(sandbox.records(verdict="allow")) == len(sandbox.records()) == 1000
