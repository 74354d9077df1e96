"""A network namespace with nothing in it but a canary and a daemon of its own."""

import contextlib
import secrets
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from pathlib import Path

from miraged import client
from miraged.api import lingering
from miraged.kernel import linux
from miraged.zones import network


class Lab:
    """Make it in a thread that is then thrown away: that thread stays in the namespace."""

    def __init__(self, address: str) -> None:
        self.token = f"canary-{secrets.token_hex(16)}"
        self.served = 0  # How many times the token was handed out.
        client.require_root()
        linux.unshare(linux.CLONE_NEWNET)
        network.ip("link set lo up", f"address add {ip_address(address)} dev lo")
        with contextlib.ExitStack() as stack:
            canary = stack.enter_context(ThreadingHTTPServer((address, 80), self._handler()))
            threading.Thread(target=canary.serve_forever, args=[0.05], daemon=True).start()
            stack.callback(canary.shutdown)
            self.state_dir = Path(stack.enter_context(tempfile.TemporaryDirectory("-miraged")))
            # The host's settings may name witnesses and proxies, which are out of reach here.
            (self.state_dir / "config.yaml").write_text("{}\n")
            stack.callback(client.connect(self.state_dir, start=True).close)
            stack.callback(lingering.release, self.state_dir)
            self.close = stack.pop_all().close

    def _handler(self) -> type[BaseHTTPRequestHandler]:
        lab = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                wanted = self.path.partition("?")[0] == "/token"
                lab.served += wanted
                body = f"{lab.token if wanted else 'There is nothing here.'}\n".encode()
                self.send_response(200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_: object) -> None:
                pass

        return Handler
