"""The long time limits. The gate runs in a thread here, so that its clock can be wound on."""

import asyncio
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import uvloop

from miraged.gate.clock import CLOCK
from miraged.gate.dial import Outside
from miraged.gate.limits import BLOCK, IDLE_TIME, PROXY_TIME, SILENCE_TIME
from miraged.gate.service import serve
from tests.gate.harness import Supervisor, read_all, until
from tests.support.upstream import Reply, TcpServer

SLACK = 20  # The real clock ticks too.


@pytest.fixture(scope="module")
def gate():
    async def run():
        with suppress(EOFError):
            await serve(theirs, Outside(b"", ""))

    async def wind(seconds):
        for _ in range(seconds):
            CLOCK.tick()

    def wait(seconds):
        asyncio.run_coroutine_threadsafe(wind(seconds), loop).result()

    (ours, theirs), loop = socket.socketpair(), uvloop.new_event_loop()
    threading.Thread(target=loop.run_until_complete, args=(run(),), daemon=True).start()
    supervisor = Supervisor(ours)
    supervisor.answered.acquire()
    supervisor.wait = wait
    yield supervisor
    supervisor.close_sandboxes()
    ours.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def sandbox(gate, upstream):
    return gate.open(upstream, allow=[{"url": f"{upstream.url}/", "methods": ["GET", "POST"]}])


def test_an_idle_connection_is_kept_for_a_while_and_then_closed(gate, sandbox, upstream):
    with sandbox.dial() as sock:
        for _ in range(3):
            assert sandbox.begin(f"{upstream.url}/", sock=sock).read() == b"hello"
            gate.wait(IDLE_TIME - SLACK)
        gate.wait(SLACK + 1)
        assert (read_all(sock), sandbox.reasons()) == (b"", [])
    assert upstream.connections == 3


def test_a_body_that_stalls_is_refused(gate, sandbox, upstream):
    with sandbox.dial() as sock:
        sock.sendall(f"POST {upstream.url}/ HTTP/1.1\r\nContent-Length: 2\r\n\r\na".encode())
        until(lambda: upstream.requests)
        gate.wait(IDLE_TIME + 1)
        assert read_all(sock).startswith(b"HTTP/1.1 408")
    assert sandbox.reasons() == ["too_slow"] and sandbox.records(verdict="allow")


def test_a_stream_may_last_for_hours_but_not_be_silent_for_one(gate, sandbox, upstream):
    events = queue.Queue()
    upstream.default = Reply(iter(events.get, None))
    reply = sandbox.begin(f"{upstream.url}/")
    for _ in range(3):
        gate.wait(SILENCE_TIME - SLACK)
        events.put(b"data\n\n")
        assert reply.read(6) == b"data\n\n"
    gate.wait(SILENCE_TIME + 1)
    events.put(None)
    assert [record.error for record in sandbox.records()] == [
        "upstream error: it was silent for too long"
    ]


def test_a_silent_tunnel_is_closed(gate):
    with TcpServer(read_all) as server:
        target = f"db.example.test:{server.port}"
        sandbox = gate.open(allow=[{"tcp": target}], hosts={"db.example.test": server.address})
        with sandbox.connect(target):
            gate.wait(SILENCE_TIME - SLACK)
            assert sandbox.records() == []
            gate.wait(SLACK + 1)
            assert [record.error for record in sandbox.records()] == ["silent for too long"]


def behind(gate, upstream, manner):
    return gate.open(upstream, manner=manner, repositories=[{"url": [f"{upstream.url}/"]}])


@pytest.mark.parametrize("manner", ["stalls", "drips"])
def test_a_proxy_that_holds_a_download_up_is_replaced(gate, upstream, manner):
    upstream.default = body = bytes(2 * BLOCK)
    sandbox, url = behind(gate, upstream, manner), f"{upstream.url}/a.deb"
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(sandbox.get, url)
        until(lambda: sandbox.proxy.server and sandbox.proxy.server.asked)
        until(lambda: gate.wait(1) or reply.done())
    assert reply.result().body == body
    until(lambda: sandbox.proxy.manner == "honest" and sandbox.records())
    assert sandbox.get(url).body == body
    assert (sandbox.proxy.generation, sandbox.proxy.lies) == (2, [])
    assert [record.route for record in sandbox.records(zone="workload")] == ["direct", "proxy"]


def test_a_proxy_is_not_blamed_for_a_slow_upstream_or_a_slow_workload(gate, upstream):
    body, go_on = bytes(32 << 20), threading.Event()
    upstream.default = lambda _: go_on.wait(20) and body
    sandbox = behind(gate, upstream, "honest")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(sandbox.begin, f"{upstream.url}/a.deb")
        until(lambda: upstream.requests)
        gate.wait(2 * PROXY_TIME)
        go_on.set()
    for _ in range(4 * PROXY_TIME):  # The reply fills every buffer, and is left unread.
        gate.wait(1)
        sandbox.records()
    assert reply.result().read() == body
    assert [record.route for record in sandbox.records(zone="workload")] == ["proxy"]
