"""Floods, slow clients, large files and a slow log."""

import random
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from miraged.evidence.records import Http, Suppressed
from miraged.gate.limits import DENIAL_BURST, MAX_CONNECTIONS
from tests.gate.harness import NOBODY, Gate, read_all, until
from tests.support.upstream import Reply, TcpServer

MIB = 1 << 20
RESET = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)


@pytest.fixture
def open_to(gate, upstream):
    rules = [{"url": f"{upstream.url}/", "methods": ["GET", "POST"]}]
    return lambda **options: gate.open(upstream, allow=rules, **options)


def resident(gate):
    return int(gate.status("VmRSS")[0]) << 10


def settled(measure):
    """Waits until a count has stopped growing."""
    last = None
    while last != (last := measure()):
        time.sleep(0.3)
    return last


def test_the_gate_has_no_privilege(gate):
    assert gate.status("Uid") == [str(NOBODY)] * 4
    assert int(gate.status("CapPrm")[0], 16) == 0


def test_recorded_and_suppressed_denials_add_up_and_a_neighbour_loses_none(open_to, upstream):
    noisy, neighbour, count = open_to(), open_to(), 2003
    denied = "GET http://no.example.test/ HTTP/1.1\r\n\r\n"
    assert noisy.raw(denied * count).count(b"HTTP/1.1 403") == count
    noisy.get(f"{upstream.url}/")
    neighbour.raw(denied)
    suppressed = sum(record.count for record in noisy.records(Suppressed))
    assert suppressed > 0 and DENIAL_BURST <= len(noisy.reasons()) == count - suppressed
    assert len(noisy.records(verdict="allow")) == len(neighbour.reasons()) == 1


def test_a_sandbox_at_its_connection_limit_costs_a_neighbour_nothing(gate, open_to, upstream):
    greedy, neighbour = open_to(), open_to()
    before = gate.descriptors()
    with ExitStack() as stack:
        held = [stack.enter_context(greedy.dial()) for _ in range(MAX_CONNECTIONS)]
        with greedy.dial() as extra:
            assert read_all(extra).startswith(b"HTTP/1.1 429")
        assert greedy.get(f"{upstream.url}/", sock=held[-1]).status == 200
        assert neighbour.get(f"{upstream.url}/").status == 200
    assert greedy.reasons() == ["too_many_connections"]
    greedy.close()
    neighbour.close()
    assert until(lambda: gate.descriptors() < before)


def test_a_neighbour_is_served_in_the_middle_of_a_flood(open_to, upstream):
    noisy, neighbour = open_to(), open_to()
    flood = b"GET http://no.example.test/ HTTP/1.1\r\n\r\n" * 1000
    with ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(noisy.dial()).sendall(flood)
        assert neighbour.get(f"{upstream.url}/").status == 200
        counts = [getattr(record, "count", 1) for record in noisy.records()]
    assert sum(counts) < 50_000


def test_allowed_requests_wait_for_the_log(gate, open_to, upstream):
    sandbox, count = open_to(), 1009
    request = f"GET {upstream.url}/{'a' * 4000} HTTP/1.1\r\n\r\n"
    gate.reading.clear()
    asking = threading.Thread(target=sandbox.raw, args=(request * count,))
    asking.start()
    until(lambda: upstream.requests)
    assert settled(lambda: len(upstream.requests)) < count / 2
    gate.reading.set()
    asking.join()
    assert len(sandbox.records(Http)) == len(upstream.requests) == count


def test_the_gate_stops_serving_when_the_supervisor_has_gone(upstream):
    gate = Gate()
    sandbox = gate.open(upstream, allow=[{"url": f"{upstream.url}/"}])
    assert (sandbox.get(f"{upstream.url}/").status, gate.stop()) == (200, 0)
    with pytest.raises(ConnectionRefusedError):
        sandbox.dial()


def test_slow_heads_hellos_and_proxies_run_out_of_time(gate, open_to, upstream):
    """One test, so that the three share a wait."""
    sandbox = open_to()
    stalled = gate.open(upstream, manner="stalls", repositories=[{"url": [f"{upstream.url}/"]}])
    with sandbox.dial() as head, sandbox.connect(upstream.authority) as hello:
        head.sendall(b"GET / HTTP/1.1\r\n")
        hello.sendall(b"\x16\x03")
        assert stalled.get(f"{upstream.url}/a.deb").body == b"hello"
        assert read_all(head).startswith(b"HTTP/1.1 408")
        assert read_all(hello).startswith(b"\x15")
    assert (sandbox.reasons(), stalled.proxy.lies) == (["too_slow"] * 2, [])
    assert stalled.records(zone="proxy")[0].error == "proxy fault: it stalled for 10 seconds"


@pytest.mark.parametrize("path", ["file", "file.deb"])
def test_a_client_that_does_not_read_holds_upstream_back(gate, upstream, path):
    sent = []
    upstream.default = Reply(sent.append(1) or bytes(MIB) for _ in range(200))
    sandbox, before = (
        gate.open(upstream, repositories=[{"url": [f"{upstream.url}/"]}]),
        resident(gate),
    )
    reply = sandbox.begin(f"{upstream.url}/{path}")
    assert settled(lambda: len(sent)) < 100 and resident(gate) < before + 16 * MIB
    assert sum(map(len, iter(lambda: reply.read(MIB), b""))) == 200 * MIB


def test_an_upstream_that_does_not_read_holds_the_client_back(gate):
    done = threading.Event()
    with TcpServer(lambda _: done.wait(20)) as server:
        url = f"http://api.example.test:{server.port}/"
        rules = [{"url": url, "methods": ["POST"]}]
        sandbox = gate.open(allow=rules, hosts={"api.example.test": server.address})
        with sandbox.dial() as sock, suppress(socket.timeout):
            sock.sendall(f"POST {url} HTTP/1.1\r\nContent-Length: {200 * MIB}\r\n\r\n".encode())
            sock.settimeout(0.5)
            for sent in range(200):
                assert sent < 100
                sock.sendall(bytes(MIB))
        done.set()
        assert server.connections == 1


def test_resets_at_any_moment_leave_nothing_behind(gate, upstream, secure):
    """The `gate` fixture also checks that nothing was logged."""
    rng, body = random.Random(3), bytes(300_000)

    def hang_up(sock):
        sock.send(rng.choice([b"", b"HTTP/1.1 200 OK\r\n\r\nx", body]))
        sock.setsockopt(*RESET)
        sock.close()

    def abuse(_):
        method, url = rng.choice(["GET", "POST"]), rng.choice(urls)
        with suppress(OSError, AssertionError), ExitStack() as stack:
            if url.startswith("http:"):
                sock = sandbox.dial()
            elif url.startswith("https:"):
                sock = sandbox.secure(sandbox.connect(secure.authority), secure.host)
            else:
                sock = sandbox.connect(url)
            stack.enter_context(sock).setsockopt(*RESET)
            sent = body * (method == "POST")
            request = f"{method} {url} HTTP/1.1\r\nContent-Length: {len(sent)}\r\n\r\n".encode()
            sock.sendall(((request + sent) * 3)[: rng.choice([9, 200, 400_000, None])])
            sock.settimeout(0.02)
            for _ in range(rng.randrange(3)):
                sock.recv(1 << 16)

    upstream.default = secure.default = body
    gate.open().close()  # libuv opens one spare descriptor with its first listener.
    before = gate.descriptors()
    with TcpServer(hang_up) as rude, ThreadPoolExecutor(8) as pool:
        sites = [upstream.url, secure.url, f"http://{upstream.host}:{rude.port}"]
        urls = [f"{site}/{path}" for site in sites for path in ("api", "repo/a.deb")]
        urls.append(f"{secure.host}:{rude.port}")
        rules = [{"url": f"{site}/api", "methods": ["GET", "POST"]} for site in sites]
        sandbox = gate.open(
            upstream,
            secure,
            manner="honest",
            repositories=[{"url": [f"{site}/repo/" for site in sites]}],
            allow=[*rules, {"tcp": urls[-1]}],
        )
        list(pool.map(abuse, range(800)))
    assert sandbox.get(f"{upstream.url}/repo/a.deb").body == body and sandbox.proxy.lies == []
    sandbox.close()
    assert len(sandbox.records(Http, verdict="allow")) >= len(upstream.requests + secure.requests)
    assert until(lambda: gate.descriptors() <= before)
