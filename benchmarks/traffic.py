"""The gate's peers, its upstream and its clients.

wrk and curl run in a real sandbox for the gate, and on loopback for its peers, which spares the
peers a veth and the kernel's filters. nginx is upstream. Everything shares the machine's cores.
"""

import os
import socket
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import cpu_seconds
from miraged.addresses import GATE_URL
from miraged.gate import authority
from tests.support.instance import Instance, until

HOST = "upstream.example.test"
LARGE, MEDIUM = 512 << 20, 64 << 10

_SCRIPT = Path(__file__).with_name("requests.lua").resolve()
_MITMDUMP = Path(__file__).parents[1] / ".cache/mitmproxy/bin/mitmdump"
_NGINX = """
daemon off; pid {folder}/nginx.pid; error_log stderr; events {{ worker_connections 4096; }}
http {{
    access_log off; open_file_cache max=16; tcp_nopush on; root {folder};
    keepalive_requests 10000000;
    server {{
        listen 127.0.0.1:80; listen 127.0.0.1:443 ssl;
        ssl_certificate {folder}/server.pem; ssl_certificate_key {folder}/server.pem;
        location /repo/large/ {{ sendfile on; try_files /large =404; }}
        location /repo/medium/ {{ sendfile on; try_files /medium =404; }}
        location /api/chunked/ {{ ssi on; ssi_types *; try_files /small =404; }}
        location / {{ try_files /small =404; error_page 405 =200 /small; }}
    }}
}}
"""
_SQUID = """
http_port 127.0.0.1:3129
hosts_file {folder}/hosts
acl upstream dstdomain upstream.example.test
http_access allow upstream
http_access deny all
cache deny all
access_log daemon:{folder}/logs/access.log
cache_log {folder}/logs/cache.log
pid_filename none
pinger_enable off
shutdown_lifetime 0 seconds
"""


class Load(NamedTuple):
    rate: float  # Requests a second.
    delay: float  # The median, in microseconds.
    cost: float  # Microseconds of the proxy's CPU time for each request.


def _on_host(argv: list[str]) -> str:
    return subprocess.check_output(argv, text=True)


@dataclass
class Way:
    """One way to upstream."""

    proxy: str
    pids: tuple[int, ...] = ()  # Whose CPU time is counted.
    run: Callable[[list[str]], str] = _on_host

    def load(self, url: str, manner: str = "get", spread: int = 10_000, clients: int = 32) -> Load:
        """One second of requests. requests.lua explains the first three arguments."""
        before = cpu_seconds(*self.pids)
        options = ["-t1", f"-c{clients}", "-d1", "-s", str(_SCRIPT)]
        output = self.run(["wrk", *options, self.proxy, "--", url, manner, str(spread)])
        count, duration, delay, errors = map(float, output.rpartition("result")[2].split())
        assert count and not errors, output
        return Load(count / duration * 1e6, delay, (cpu_seconds(*self.pids) - before) / count * 1e6)

    def download(self, urls: str, size: int) -> float:
        """The mean seconds for each file, one after another. `urls` may hold a range, as [1-9]."""
        report = "%{stderr}%{size_download} %{time_total}\n"
        # Through its standard output, curl makes two writes of each read.
        curl = 'curl -fsS -w "$0" -x "$1" "$2"' + " -o /dev/null" * ("[" not in urls)
        # It writes its report a byte at a time, and each would wake the reader of a pipe.
        script = f"said=$(mktemp); {curl} 2>$said >/dev/null; cat $said; rm $said"
        figures = self.run(["sh", "-c", script, report, self.proxy, urls]).split()
        assert set(figures[::2]) == {str(size)}, figures
        return sum(map(float, figures[1::2])) / len(figures[1::2])

    def over_tls(self) -> "Way":
        return replace(self, proxy=f"https://{HOST}")


class Rig:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._stack = folder, stack
        self._lay_out()
        self._serve(443, "/usr/sbin/nginx", "-e", "stderr", "-c", folder / "nginx.conf")
        self.instance = self.daemon("miraged")
        stack.callback(self.instance.close)

    def daemon(self, name: str) -> Instance:
        return Instance(self._folder / name, extra_roots=[self._folder / "roots.pem"]).start()

    def gate(self, name: str, policy: dict | Path, instance: Instance | None = None) -> Way:
        """A new sandbox. The supervisor's time counts, since it writes and signs the records."""
        instance = instance or self.instance
        instance.create(name, "--mount", f"{_SCRIPT}:{_SCRIPT}", policy=policy)
        pids = instance.daemon.pid, instance.child("miraged.gate")
        return Way(GATE_URL, pids, lambda argv: instance.exec(name, argv, check=True).stdout)

    def squid(self) -> Way:
        pid = self._serve(3129, "/usr/sbin/squid", "-N", "-f", self._folder / "squid.conf")
        loggers = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return Way("http://127.0.0.1:3129", (pid, *map(int, loggers)))

    def apt_cacher(self) -> Way:
        cache = self._folder / "cache"
        settings = ["Port=3142", "BindAddress=127.0.0.1", "ForeGround=1", "LogDir="]
        settings += [f"SocketPath={cache}/socket", f"CacheDir={cache}", "Proxy=http://127.0.0.1:80"]
        self._serve(3142, "/usr/sbin/apt-cacher-ng", *settings)
        return Way("http://127.0.0.1:3142")

    def mitmproxy(self) -> Way:
        """As a reverse proxy, since wrk sends no CONNECT. It logs each request and checks none."""
        options = ["--mode", "reverse:https://127.0.0.1@127.0.0.1:8443", "--ssl-insecure"]
        pid = self._serve(8443, _MITMDUMP, *options, "--set", f"confdir={self._folder}/logs")
        return Way("https://127.0.0.1:8443", (pid,))

    def _serve(self, port: int, *argv: object) -> int:
        def listening() -> bool:
            with socket.socket() as sock:
                return sock.connect_ex(("127.0.0.1", port)) == 0

        with open(self._folder / f"logs/{port}.log", "w") as log:
            process = self._stack.enter_context(subprocess.Popen(list(map(str, argv)), stdout=log))
        self._stack.callback(process.terminate)
        until(listening)
        return process.pid

    def _lay_out(self) -> None:
        folder, signer = self._folder, authority.create("of the benchmark")
        files = {
            "nginx.conf": _NGINX.format(folder=folder).encode(),
            "squid.conf": _SQUID.format(folder=folder).encode(),
            "hosts": f"127.0.0.1 {HOST}\n".encode(),
            "roots.pem": signer.certificate,
            "server.pem": authority.issue(signer, HOST),
            "small": os.urandom(512).hex().encode(),
            "medium": os.urandom(MEDIUM),
            "large": os.urandom(1 << 20) * (LARGE >> 20),
        }
        for name, content in files.items():
            (folder / name).write_bytes(content)
        for name in ("logs", "cache"):
            (folder / name).mkdir()
            (folder / name).chmod(0o777)
        folder.chmod(0o755)
