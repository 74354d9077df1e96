"""A runc container, attached and not: its start, and its requests."""

import subprocess
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from benchmarks.common import milliseconds, row, turns
from benchmarks.traffic import HOST
from tests.support.containers import FAR, Container, Site
from tests.support.instance import Instance, until

_NGINX = """
daemon off; pid {folder}/nginx.pid; error_log stderr; events {{}}
http {{ access_log off; keepalive_requests 10000000; server {{ return 200 {body}; }} }}
"""


def starts(site: Site, up: Instance) -> None:
    def run(runtime: object) -> float:
        box = Container(site, runtime=runtime, command=["true"])
        # With a timeout, the wait would poll in steps of up to 50 ms.
        return milliseconds(partial(box.runc, "run", "-b", box.bundle, box.name, timeout=None))

    ours, theirs = turns(9, partial(run, site.wrapper(up)), partial(run, "runc"))
    row("Container: `miraged-runc run` of `true`", "ms", ours, "runc", theirs)


def rate(box: Container, host: str, *options: str) -> float:
    wrk = "wrk", "-t1", "-c32", "-d1", *options, f"http://{host}/"
    said = box.runc("exec", box.name, *wrk).stdout
    assert "Non-2xx" not in said and "errors" not in said, said
    return float(said.partition("Requests/sec:")[2].split()[0])


def requests(site: Site, up: Instance) -> None:
    free, by_address, by_url = (site.start() for _ in range(3))
    by_address.attach(up, {"allow": [{"cidr": f"{FAR[4]}/32", "ports": [80]}]})
    by_url.attach(up, {"allow": [{"url": f"http://{HOST}/"}], "hosts": {HOST: FAR[4]}})
    (by_url.bundle / "root/etc/nsswitch.conf").write_text("hosts: dns\n")
    for box in free, by_address, by_url:
        (box.bundle / "root/etc/services").write_text("http 80/tcp\n")
    ways = partial(rate, by_address, FAR[4]), partial(rate, by_url, HOST)
    filtered, judged, theirs = turns(3, *ways, partial(rate, free, FAR[4]))
    row("Container: 1 KiB GETs, `cidr` rule", "a second", filtered, "unattached", theirs)
    row("The same, `url` rule, judged and logged", "a second", judged, "unattached", theirs)


def main(folder: Path, site: Site) -> None:
    (settings := folder / "nginx.conf").write_text(_NGINX.format(folder=folder, body="x" * 1024))
    with ExitStack() as stack:
        up = stack.enter_context(closing(Instance(folder / "attached").start()))
        stack.callback(site.clear)
        argv = "/usr/sbin/nginx", "-e", "stderr", "-c", settings
        stack.callback(stack.enter_context(subprocess.Popen(argv)).terminate)
        until((folder / "nginx.pid").exists)
        starts(site, up)
        requests(site, up)
