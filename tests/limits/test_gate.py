"""The gate's sizes and counts, against a real gate."""

import asyncio
import itertools
import socket
import threading
from contextlib import ExitStack, suppress
from tempfile import TemporaryFile
from unittest.mock import patch

import dns.message
import pytest

from miraged.addresses import DNS_PORT, GATE_V4
from miraged.gate import dial
from miraged.gate.digests import Entry, Table
from miraged.gate.names import Names
from tests.gate.harness import Gate, until
from tests.limits.trial import KIB, MEMORY, MIB, capped, each, status
from tests.support.policies import matcher, policy
from tests.support.upstream import Reply, TcpServer, Upstream

HOST = "limits.example.test"


@pytest.fixture(scope="module")
def gate():
    yield (gate := Gate())
    gate.close_sandboxes()
    assert (gate.faults(), gate.stop()) == ("", 0)


def exchange(gate, rest=lambda line: b"", path=lambda: "/", head=b"HTTP/1.1 204 OK\r\n\r\n"):
    """Returns the gate's own reply, if upstream's did not pass."""

    def serve(sock):
        with sock.makefile("rb") as file, suppress(OSError):
            list(iter(file.readline, b"\r\n"))
            sock.sendall(head)

    with TcpServer(serve) as server:
        site = f"http://{HOST}:{server.port}"
        sandbox = gate.open(allow=[{"url": f"{site}/"}], hosts={HOST: server.address})
        line = f"GET {site}{path()} HTTP/1.1".encode()
        reply = sandbox.raw(line + rest(line) + b"\r\n\r\n").decode()
    return "" if reply.startswith("HTTP/1.1 204") else reply or "no reply"


def denials(count, gate):
    sandbox = gate.open()
    sandbox.raw("GET http://no.example.test/ HTTP/1.1\r\n\r\n" * count)
    return "suppressed" * (len(sandbox.reasons()) < count)


def head_bytes(size, gate):
    return exchange(gate, lambda line: b"\r\nX: ".ljust(size - len(line) - 4, b"a"))


def head_lines(count, gate):
    return exchange(gate, lambda _: b"\r\nX: a" * count)


def target(size, gate):
    return exchange(gate, path=lambda: "/".ljust(size, "a"))


def reply_head(size, gate):
    return exchange(gate, head=b"HTTP/1.1 204 OK\r\nX: ".ljust(size - 4, b"a") + b"\r\n\r\n")


def query(kind):
    def attempt(size, gate):
        sandbox = gate.open(port=DNS_PORT, allow=[{"url": f"http://{HOST}/"}])
        data = dns.message.make_query(HOST, "A").to_wire().ljust(size, b"\0")
        with sandbox.namespace.socket(kind) as sock, suppress(ConnectionResetError):
            sock.connect((GATE_V4, DNS_PORT))
            sock.send(size.to_bytes(2) + data if kind == socket.SOCK_STREAM else data)
            sock.recv(KIB)
        return "".join(record.reason for record in until(sandbox.records))

    return attempt


def redirects(count, gate):
    with Upstream() as site, Upstream(HOST) as blobs:
        hops = itertools.count()
        onward = Reply(status=302, headers={"Location": f"{blobs.url}/"})
        site.default = blobs.default = lambda _: onward if next(hops) < count else b""
        rule = {"url": f"{site.url}/", "redirects": [f"{blobs.url}/"]}
        return gate.open(site, blobs, allow=[rule]).get(f"{site.url}/").body.decode()


def proxy_connections(count, gate):
    with Upstream() as site, ExitStack() as stack:
        sandbox = gate.open(site, manner="stalls", repositories=[{"url": [f"{site.url}/"]}])
        stack.enter_context(sandbox.dial()).sendall(
            f"GET {site.url}/a.deb HTTP/1.1\r\n\r\n".encode()
        )
        until(lambda: sandbox.proxy.server and sandbox.proxy.server.asked)
        for _ in range(count):
            (last := stack.enter_context(sandbox.proxy.namespace.socket())).connect(
                sandbox.proxy.server.parent
            )
        with suppress(OSError):
            last.sendall(b"GET")
            last.shutdown(socket.SHUT_WR)
            if last.recv(KIB).startswith(b"HTTP/1.1 4"):
                return ""
        return "".join(sandbox.reasons()) or "refused, but not recorded"


@pytest.mark.timeout(30)
@each(
    ("gate", "Denials recorded | 200 at once", 200, denials, "suppressed", 100),
    ("gate", "head | 32 KiB", 32 * KIB, head_bytes, "over 32768 bytes"),
    ("gate", "100 lines", 100, head_lines, "over 100 header lines"),
    ("gate", "query | 8 KiB", 8 * KIB, target, "over 8192 bytes"),
    ("gate", "head | 128 KiB", 128 * KIB, reply_head, "over 131072 bytes"),
    ("gate", "DNS query | 4 KiB", 4 * KIB, query(socket.SOCK_DGRAM), "bad_dns"),
    ("gate", "DNS query | 4 KiB", 4 * KIB, query(socket.SOCK_STREAM), "bad_dns"),
    ("gate", "followed | 5", 5, redirects, "more than 5 times"),
    ("gate", "1,024 a proxy", 1024, proxy_connections, "too_many_connections"),
)
def test_the_gate_serves_up_to_a_limit_and_not_past_it(limit, gate):
    limit.check(gate)
    assert status("VmHWM", gate.process.pid) < MEMORY


def own_addresses(count):
    (names := Names()).adopt(policy(mode="audit"))
    *_, last = (names.address(f"n{number}.example.test") for number in range(count))
    return "" if names.host(last) else "shared"


def lookups(count):
    """None of them ends until all have been counted."""
    begun, release = [], threading.Event()

    async def ask():
        dialer = dial.Dialer(dial.Outside(b"", ""), matcher())
        waiting = asyncio.gather(*(dialer._resolve(HOST) for _ in range(count)))
        await asyncio.to_thread(until, lambda: len(begun) >= min(count, 4))
        await asyncio.sleep(0.1)
        at_once = len(begun)
        release.set()
        await waiting
        return "" if at_once == count else "it waited"

    with patch.object(dial, "_look_up", lambda host: begun.append(host) or release.wait(20)):
        return asyncio.run(ask())


def table(size):
    with TemporaryFile() as file:
        digests = Table(file.fileno())
        for number in range(size // MIB):
            digests.put(number.to_bytes(32), Entry("name", bytes(MIB - KIB)))
        return "" if digests.get(bytes(32)) else "it started again"


@pytest.mark.timeout(30)
@each(("gate", "at once | 4", 4, lookups, "it waited"))
def test_look_ups_past_a_limit_wait(limit):
    limit.check()


@each(
    ("gate", "4,096 a sandbox", 4096, own_addresses, "shared"),
    ("gate", "table | 64 MiB", 64 * MIB, table, "started again", MIB),
)
def test_the_gate_remembers_up_to_a_limit(limit):
    with capped():
        limit.check()
