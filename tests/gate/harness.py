"""Plays the supervisor, against a real gate process.

Each zone gets a network namespace in which every address is local. So, as behind the kernel's
filter, whatever is dialled there arrives at the gate.
"""

import ctypes
import http.client
import itertools
import json
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import dns.message
import dns.query

import miraged
from miraged import wire
from miraged.addresses import DNS_PORT, GATE_PORT, GATE_URL, GATE_V4, ZONE_V4
from miraged.gate import authority, messages
from tests.support import proxy as fixture
from tests.support.upstream import CA, trusting

NOBODY = 65534
CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None)


def until(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)
    return result


class Namespace:
    def __init__(self):
        with self._returning():
            assert _libc.unshare(CLONE_NEWNET) == 0
            self._file = open("/proc/thread-self/ns/net")  # noqa: SIM115
            script = "link set lo up\nroute add local default dev lo\n"
            subprocess.run(["ip", "-batch", "-"], input=script.encode(), check=True)

    @contextmanager
    def _returning(self):
        with open("/proc/thread-self/ns/net") as home:
            try:
                yield
            finally:
                assert _libc.setns(home.fileno(), CLONE_NEWNET) == 0

    @contextmanager
    def entered(self):
        with self._returning():
            assert _libc.setns(self._file.fileno(), CLONE_NEWNET) == 0
            yield

    def socket(self, kind=socket.SOCK_STREAM):
        with self.entered():
            return socket.socket(type=kind)

    def listener(self, port):
        with self.entered():
            return socket.create_server(("", port))


class ProxyZone:
    """Runs the fixture proxy. A replacement is honest."""

    def __init__(self, gate, name, manner):
        self.gate, self.name, self.manner = gate, name, manner
        self.generation = 0
        self.lies = []
        self.server = None

    def start(self):
        if self.manner == "never_starts":
            self.gate.send(messages.ProxyDown(self.name, "it is not installed"))
            return
        if not self.server:
            self.generation += 1
            self.namespace = Namespace()
            self.listener = self.namespace.listener(GATE_PORT)
            self.table = tempfile.TemporaryFile()  # noqa: SIM115
            with self.namespace.entered():  # A thread starts in its parent's namespace.
                self.server = fixture.Server((ZONE_V4, 3142), self.manner, GATE_URL)
                threading.Thread(
                    target=self.server.serve_forever, args=(0.01,), daemon=True
                ).start()
        fds = [self.listener.fileno(), self.table.fileno()]
        self.gate.send(messages.ProxyUp(self.name, self.generation, 3142), fds)

    def hand_sockets(self):
        sockets = [self.namespace.socket() for _ in range(8)]
        fds = [sock.fileno() for sock in sockets]
        self.gate.send(messages.ProxySockets(self.name, self.generation), fds)

    def replace(self, lie=None):
        self.stop()
        self.manner = "honest"
        self.gate.send(messages.ProxyDown(self.name, "it is being replaced"))
        self.lies += [lie] if lie else []

    def stop(self):
        if self.server:
            self.server.shutdown()
            self.server.server_close()
            self.server = None


class Supervisor:
    def __init__(self, sock):
        self.channel = wire.Channel(sock, messages.FromGate)
        self.reading = threading.Event()
        self.reading.set()
        self.sandboxes, self.proxies = {}, {}
        self.answered = threading.Semaphore(0)
        self._numbers = itertools.count(1)
        self._sending = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message, fds=()):
        with self._sending:
            self.channel.send(message, fds)

    def ask(self, message, fds=()):
        self.send(message, fds)
        assert self.answered.acquire(timeout=20)

    def open(self, *upstreams, port=GATE_PORT, spent=None, information=None, **terms):
        """The gate listens on `port` alone."""
        sandbox = Sandbox(self, next(self._numbers))
        self.sandboxes[sandbox.number] = sandbox
        terms = sandbox.terms(*upstreams, **terms)
        message = messages.OpenSandbox(**terms, authority=sandbox.authority, spent=spent or {})
        message.information = information or {}
        with sandbox.namespace.listener(port) as tcp, sandbox.namespace.socket(2) as udp:
            udp.bind((GATE_V4, DNS_PORT))
            self.ask(message, [tcp.fileno(), udp.fileno()])
        return sandbox

    def close_sandboxes(self):
        self.reading.set()
        for sandbox in self.sandboxes.values():
            sandbox.close()
        for proxy in self.proxies.values():
            proxy.stop()
        self.sandboxes, self.proxies = {}, {}

    def _listen(self):
        while self.reading.wait():
            try:
                message, _ = self.channel.receive()
            except EOFError:
                return
            match message:
                case messages.Report():
                    self.sandboxes[message.sandbox].reported += message.records
                case messages.Spent():
                    self.sandboxes[message.sandbox].spent |= message.spent
                    self.sandboxes[message.sandbox].information |= message.information
                case messages.Found():
                    self.sandboxes[message.sandbox].findings.append(message.finding)
                case messages.NeedProxy():
                    self.proxies[message.proxy].start()
                case messages.NeedSockets():
                    self.proxies[message.proxy].hand_sockets()
                case messages.ProxyLied():
                    self.proxies[message.proxy].replace(message)
                case messages.ProxyStalled():
                    self.proxies[message.proxy].replace()
                case _:
                    self.answered.release()


class Gate(Supervisor):
    def __init__(self, outbound_proxy="", prepare=":"):
        """`prepare` is a shell command, run first in the gate's own mount namespace."""
        ours, theirs = socket.socketpair()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            command = ["unshare", "--mount", "sh", "-c", f'{prepare} && exec "$@"', "sh"]
            command += [sys.executable, "-I", "-m", "miraged.gate", str(theirs.fileno())]
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stderr=self.log)
        super().__init__(ours)
        self.ask(messages.Configure(NOBODY, CA.certificate, outbound_proxy))
        # Installed in root's home, the gate could import nothing from here on. So none here can.
        inside = ["nsenter", "--mount", "--target", str(self.process.pid)]
        for folder in (*map(sysconfig.get_path, ("purelib", "stdlib")), *miraged.__path__):
            subprocess.run([*inside, "mount", "-t", "tmpfs", "hidden", folder], check=True)

    def faults(self):
        """What the gate has logged, which should be nothing."""
        return os.pread(self.log.fileno(), 1 << 20, 0).decode()

    def stop(self):
        self.channel.sock.shutdown(socket.SHUT_RDWR)
        return self.process.wait(10)

    def status(self, key):
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return dict(line.split(":\t") for line in lines)[key].split()

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))


class Sandbox:
    def __init__(self, gate, number):
        self.gate, self.number = gate, number
        self.namespace = Namespace()
        self.authority = authority.create("test")
        self.reported, self.spent = [], {}
        self.findings, self.information = [], {}

    def terms(self, *upstreams, manner=None, secrets=None, **policy):
        """The policy pins each of `upstreams`. With a `manner` there is a proxy."""
        hosts = {name: pin for upstream in upstreams for name, pin in upstream.hosts.items()}
        policy = {"version": 1, **policy, "hosts": hosts | policy.get("hosts", {})}
        name = policy.get("group", f"own-{self.number}") if manner else ""
        if name:
            self.proxy = self.gate.proxies.setdefault(name, ProxyZone(self.gate, name, manner))
        encoded = json.dumps(policy).encode()
        return {"sandbox": self.number, "policy": encoded, "secrets": secrets or {}, "proxy": name}

    def reload(self, *upstreams, **terms):
        self.gate.ask(messages.ReloadSandbox(**self.terms(*upstreams, **terms)))

    def close(self):
        self.gate.ask(messages.CloseSandbox(self.number))

    def records(self, kind=object, /, **wanted):
        """All so far, but for the first records of what is on record twice."""
        self.gate.ask(messages.Flush())
        return [
            record
            for record in self.reported
            if isinstance(record, kind) and getattr(record, "stage", "") != "open"
            if all(getattr(record, key, None) == value for key, value in wanted.items())
        ]

    def reasons(self):
        return [record.reason for record in self.records(verdict="deny")]

    def dial(self, address=GATE_V4, port=GATE_PORT):
        sock = self.namespace.socket()
        sock.settimeout(30)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.connect((address, port))
        return sock

    def raw(self, data, sock=None):
        """Sends bytes, closes its half, and returns all that comes back."""
        with sock or self.dial() as connected:
            connected.sendall(data.encode("latin-1") if isinstance(data, str) else data)
            connected.shutdown(socket.SHUT_WR)
            return read_all(connected)

    def connect(self, target):
        sock = self.dial()
        sock.sendall(f"CONNECT {target} HTTP/1.1\r\n\r\n".encode())
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += sock.recv(1) or b"\r\n\r\n"
        assert head.startswith(b"HTTP/1.1 200 "), head
        return sock

    def secure(self, sock, name):
        return trusting(self.authority.certificate).wrap_socket(sock, server_hostname=name)

    def begin(self, url, method="GET", headers=None, body=None, sock=None):
        """As a client with the proxy variables set would ask, unless `sock` is given."""
        scheme, _, host, path = url.split("/", 3)
        if scheme == "https:" and not sock:
            sock = self.secure(self.connect(host), host.partition(":")[0])
        client = http.client.HTTPConnection(host)
        client.sock = sock or self.dial()
        client.request(method, f"/{path}" if sock else url, body, headers or {})
        reply = client.getresponse()
        reply.client = client
        return reply

    def get(self, *args, **kwargs):
        reply = self.begin(*args, **kwargs)
        reply.body = reply.read()
        reply.client.close()
        return reply

    def query(self, name, kind="A"):
        with self.namespace.entered():
            return dns.query.udp(dns.message.make_query(name, kind, use_edns=0), GATE_V4, 10)

    def resolve(self, name):
        return self.query(name).answer[0][0].address


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(1 << 16), b""))
