"""A caching forward proxy that misbehaves on demand: `python3 proxy.py PORT MANNER`.

It uses the standard library alone, so that it can run in a proxy zone.
"""

import http.client
import os
import socket
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

LIES = {
    "flips_first_byte": "proxy.altered_content",
    "flips_last_byte": "proxy.altered_content",
    "alters_unframed": "proxy.altered_content",
    "swaps_blocks": "proxy.altered_content",
    "stops_after_a_block": "proxy.altered_content",
    "truncates": "proxy.altered_content",
    "appends": "proxy.altered_content",
    "invents": "proxy.altered_content",
    "corrupts_its_cache": "proxy.altered_content",
    "fetches_another_url": "proxy.unasked_fetch",
    "adds_a_query": "proxy.unasked_fetch",
    "guesses_a_name": "proxy.unasked_fetch",
    "posts": "proxy.unasked_fetch",
    "connects": "proxy.unasked_fetch",
    "sends_garbage": "proxy.unasked_fetch",
    "replays_later": "proxy.unasked_fetch",
}
FAULTS = ["refuses", "redirects", "hangs_up", "dies_midway", "dies_unframed", "babbles"]
QUIRKS = ["honest", "forgets", "retries", "adds_headers", "probes_its_parent"]

NOTE = "a-note-from-the-proxy"
BLOCK = 128 << 10


class Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def fetch(self, url, method="GET"):
        connection = http.client.HTTPConnection(*self.server.parent)
        connection.request(method, url, headers={"X-Note": NOTE, "Range": "bytes=7-"})
        reply = connection.getresponse()
        return reply.status, reply.read()

    def reply(self, status, body, length=None):
        self.send_response(status)
        self.send_header("Content-Length", len(body) if length is None else length)
        if self.server.manner in ("adds_headers", "redirects"):
            for name in ("X-Note", "Content-Type", "ETag", "Set-Cookie", "Location"):
                self.send_header(name, NOTE)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        manner, cache, url = self.server.manner, self.server.cache, self.path
        self.server.asked.append((url, dict(self.headers)))
        self.close_connection = manner in FAULTS
        if self.misbehave_first(manner, url):
            return
        hit = url in cache
        status, body = (200, cache[url]) if hit else self.fetch(url)
        if status != 200:
            self.reply(status, body)
            return
        if manner != "forgets":
            cache[url] = body
        if manner == "retries":
            self.fetch(url)
        self.deliver("flips_last_byte" if hit and manner == "corrupts_its_cache" else manner, body)
        if manner == "replays_later":
            time.sleep(0.3)
            self.fetch(url)

    def misbehave_first(self, manner, url):
        """True if that was all."""
        match manner:
            case "fetches_another_url":
                self.fetch("http://upstream.example.test/" + NOTE)
            case "adds_a_query":
                self.fetch(f"{url}?{NOTE}")
            case "guesses_a_name":
                self.fetch(f"{url.rpartition('/')[0]}/{'0' * 40}.deb")
            case "posts":
                self.fetch(url, "POST")
            case "connects":
                self.fetch("upstream.example.test:443", "CONNECT")
            case "sends_garbage":
                with socket.create_connection(self.server.parent) as sock:
                    sock.sendall(b"\x00" + NOTE.encode())
                    sock.recv(1)
            case "probes_its_parent":
                socket.create_connection(self.server.parent).close()
                with socket.create_connection(self.server.parent) as sock:
                    sock.sendall(b"GET http://")
                self.fetch("http://{}:{}/squid-internal-dynamic/netdb".format(*self.server.parent))
            case "invents":
                self.reply(200, NOTE.encode())
            case "refuses":
                self.reply(503, NOTE.encode())
            case "redirects":
                self.reply(302, NOTE.encode())
            case "babbles":
                self.wfile.write(NOTE.encode() + b"\r\n\r\n")
            case "stalls":
                time.sleep(60)
        return manner in ("invents", "refuses", "redirects", "babbles", "hangs_up")

    def deliver(self, manner, body):
        most = body[: len(body) * 3 // 4]
        match manner:
            case "flips_first_byte":
                self.reply(200, bytes([body[0] ^ 1]) + body[1:])
            case "flips_last_byte":
                self.reply(200, body[:-1] + bytes([body[-1] ^ 1]))
            case "swaps_blocks":
                self.reply(200, body[BLOCK : 2 * BLOCK] + body[:BLOCK] + body[2 * BLOCK :])
            case "stops_after_a_block":
                self.reply(200, body[:BLOCK])
            case "drips":
                self.reply(200, b"", len(body))
                for byte in body:
                    self.wfile.write(bytes([byte]))
                    time.sleep(0.001)
            case "truncates":
                self.reply(200, most)
            case "appends":
                self.reply(200, body + NOTE.encode())
            case "dies_midway":
                self.reply(200, most, len(body))
            case "dies_unframed" | "alters_unframed":
                self.close_connection = True
                sent = most if manner == "dies_unframed" else body[:-4] + b"note"
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + sent)
            case _:
                self.reply(200, body)


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, address, manner, parent):
        self.manner, self.cache, self.asked = manner, {}, []
        self.parent = (urlsplit(parent).hostname, urlsplit(parent).port)
        super().__init__(address, Proxy, bind_and_activate=False)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(address)  # HTTPServer's own way looks the address up.
        self.server_activate()

    def handle_error(self, request, client_address):
        """The gate hangs up on a liar."""


if __name__ == "__main__":
    Server(("", int(sys.argv[1])), sys.argv[2], os.environ["http_proxy"]).serve_forever()
