"""The gate's time limits, to the second, on a clock that only the test winds."""

import select
import socket
import threading

import pytest

from miraged.addresses import DNS_PORT, GATE_PORT
from miraged.gate.clock import CLOCK
from tests.gate.harness import until
from tests.gate.test_timeouts import gate  # noqa: F401
from tests.limits.trial import each
from tests.support.upstream import TcpServer, Upstream

HOST = "slow.example.test"


def pass_time(supervisor, seconds):
    """Each wait is a turn of the gate's loop, in which it reads what has come."""
    for step in [*[0] * 20, seconds, *[0] * 20]:
        supervisor.wait(step)


def stall(data, port=GATE_PORT, half_close=False):
    """Sends `data`, which an upstream that never answers may get, and then nothing."""

    def attempt(seconds, supervisor):
        held, done = [], threading.Event()
        with TcpServer(lambda sock: held.append(sock) or done.wait(20)) as server:
            url = f"http://{HOST}:{server.port}/"
            rules = [{"url": url, "methods": ["GET", "POST"]}]
            sandbox = supervisor.open(port=port, allow=rules, hosts={HOST: server.address})
            with sandbox.dial(port=port) as sock:
                sock.sendall(data.format(url).encode())
                if half_close:
                    sock.shutdown(socket.SHUT_WR)
                until(lambda: held or "{}" not in data)
                pass_time(supervisor, seconds)
                ended = bool(select.select([sock], [], [], 0)[0])
        done.set()
        return "ended" * ended

    return attempt


def pooled(seconds, supervisor):
    with Upstream() as site:
        sandbox = supervisor.open(site, allow=[{"url": f"{site.url}/"}])
        for _ in range(2):
            sandbox.get(f"{site.url}/")
            pass_time(supervisor, seconds)
        return "ended" * (site.connections - 1)


GET, POST = "GET {} HTTP/1.1\r\n\r\n", "POST {} HTTP/1.1\r\nContent-Length: 2\r\n\r\na"


@pytest.mark.timeout(30)
@each(
    ("gate", "A head, hello or DNS query over TCP | 10 s", 10, stall("GET /"), "ended"),
    ("gate", "over TCP | 10 s", 10, stall("\0\x20a", DNS_PORT), "ended"),
    ("gate", "An idle connection, or a stalled request body | 60 s", 60, stall(""), "ended"),
    ("gate", "body | 60 s", 60, stall(POST), "ended"),
    ("gate", "tunnel | 1 hour", 3600, stall(GET), "ended"),
    ("gate", "60 s once the client", 60, stall(GET, half_close=True), "ended"),
    ("gate", "upstream connection | 4 s", 3, pooled, "ended"),
)
def test_the_gate_waits_up_to_a_limit_and_not_past_it(limit, gate, monkeypatch):  # noqa: F811
    monkeypatch.setattr(CLOCK, "_wind", lambda: None)
    limit.check(gate)
    gate.close_sandboxes()
