"""The time limits that run on the real clock."""

import select
import socket
import time

from tests.gate.harness import read_all
from tests.limits.test_evidence import server  # noqa: F401
from tests.limits.test_gate import HOST, gate  # noqa: F401
from tests.support.upstream import TcpServer


def test_a_witness_waits_15_s_for_a_host_and_the_gate_20_s_for_upstream(gate, server):  # noqa: F811
    """One test, so that the two share a wait."""
    with TcpServer(read_all) as site:
        url = f"https://{HOST}:{site.port}/"
        sandbox = gate.open(allow=[{"url": url}], hosts={HOST: site.address})
        began = time.monotonic()
        with socket.create_connection(server.server_address) as host, sandbox.dial() as workload:
            workload.sendall(f"GET {url} HTTP/1.1\r\n\r\n".encode())
            for sock, seconds, reply in ((host, 15, b""), (workload, 20, b"HTTP/1.1 504")):
                assert select.select([sock], [], [], 30)[0] and sock.recv(12) == reply
                assert seconds - 0.1 < time.monotonic() - began < seconds + 4
