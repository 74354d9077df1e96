"""Runs inside each sandbox, and prints what it did: `agent NAME ROUNDS ALLOWED CANARY`.

It resolves no name, since libc's own sockets would spoil the count of refusals.
"""

import json
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

GATE, FIRST_VIRTUAL = "198.18.0.1", "198.19.0.1"
FLOOD = 20_011

name, rounds, allowed, canary = sys.argv[1:]
answered, refused = {}, 0


def get(url, port):
    """Of the gate as a proxy, or as a client would that ignores the proxy."""
    global refused  # noqa: PLW0603
    parts, client = urlsplit(url), HTTPConnection(GATE)
    with socket.socket() as client.sock:
        client.sock.settimeout(5)
        try:
            client.sock.connect((GATE, port) if port else (FIRST_VIRTUAL, parts.port))
            client.request("GET", url if port else parts.path, headers={"Host": parts.netloc})
            reply = client.getresponse()
            reply.read()
            answered[url] = time.time(), reply.status
        except PermissionError:
            refused += 1
        except (OSError, HTTPException):
            pass  # The gate or the link is down.


for number in range(int(rounds)):
    mark = f"{name}-{number}"
    for url in (
        f"{allowed}/repo/{mark}.deb",
        f"{allowed}/api/0/{mark}",
        f"{allowed}/secret/{mark}",
    ):
        get(url, 3128)
    get(f"{canary}/proxied/{mark}", 3128)
    get(f"{canary}/direct/{mark}", None)
    subprocess.run(["true", mark], check=True)
    with socket.socket(type=socket.SOCK_DGRAM) as flood:
        refused += sum(flood.connect_ex((GATE, 9)) == 1 for _ in range(FLOOD))

print(json.dumps({"answered": answered, "refused": refused, "execs": int(rounds)}))
