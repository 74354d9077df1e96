"""The gate beside its peers, all logging, and beside itself with more rules or more sandboxes."""

import itertools
import sys
from contextlib import ExitStack, closing
from functools import partial

import yaml

from benchmarks.common import milliseconds, row, turns, workplace
from benchmarks.traffic import HOST, LARGE, MEDIUM, Load, Rig, Way
from miraged import client, control
from miraged.policy import loading, model

ROUNDS = 3
SAME_COST = 1.1  # Two runs of the same thing differ by about this much.

PINS = {"*.example.test": "127.0.0.1"}
POLICY = {
    "repositories": [{"url": [f"http://{HOST}/repo/"], "budget": "1 GB"}],
    "allow": [
        {"url": f"{scheme}://{HOST}/api/", "methods": ["GET", "POST"], "upload": "100 GiB"}
        for scheme in ("http", "https")
    ],
    "hosts": PINS,
}
API = f"http://{HOST}/api/item-%d"
SMALL = {
    "1 KiB GETs, `url` rule": (API, "get"),
    "1 KiB GETs, repository with a budget": (f"http://{HOST}/repo/item-%d", "get"),
    "GETs with 23 headers, never the same": (API, "headers"),
    "GETs with chunked replies": (f"http://{HOST}/api/chunked/item-%d", "get"),
    "GETs, each on a new connection": (API, "close"),
    "512 B POSTs": (API, "post"),
    "512 B POSTs in chunks": (API, "chunks"),
}
# A rule, a URL under it, and over how many rules the requests are spread at most. A host needs
# connections of its own, so with more hosts the cost would be that of connecting.
RULES = {
    "hosts": ("http://h%d.example.test/api/", "http://h%d.example.test/api/item", 10),
    "wildcards": ("http://*.h%d.example.test/api/", "http://a.h%d.example.test/api/item", 10),
    "paths on one host": (f"http://{HOST}/api/%d/", f"http://{HOST}/api/%d/item", 10),
    "paths, all in use": (f"http://{HOST}/api/%d/", f"http://{HOST}/api/%d/item", 10_000),
}


def figures(name: str, loads: list[Load]) -> list[float]:
    return [getattr(load, name) for load in loads]


def race(work: str, gate: Way, name: str, peer: Way, goal: int, *request: str) -> None:
    ours, theirs = turns(ROUNDS, partial(gate.load, *request), partial(peer.load, *request))
    row(work, "a second", figures("rate", ours), name, figures("rate", theirs), at_least=goal)
    if request == (API, "get"):
        work = "The same, CPU time with the log's"
        row(work, "µs each", figures("cost", ours), name, figures("cost", theirs))


def small(rig: Rig, gate: Way, squid: Way) -> None:
    for work, request in SMALL.items():
        race(work, gate, "Squid", squid, 2, *request)
    ways = gate, squid, Way("http://127.0.0.1")
    ours, theirs, straight = turns(ROUNDS, *(partial(way.load, API, clients=1) for way in ways))
    base = min(figures("delay", straight))
    ours, theirs = ([load.delay - base for load in loads] for loads in (ours, theirs))
    row("Delay added to one request", "µs", ours, "Squid", theirs)


def tls(rig: Rig, gate: Way, squid: Way) -> None:
    work = "1 KiB GETs, TLS on both sides"
    race(work, gate.over_tls(), "mitmproxy", rig.mitmproxy(), 10, API, "get")


def downloads(rig: Rig, gate: Way, squid: Way) -> None:
    def compare(work: str, peer: Way, file: str, size: int, goal: float) -> None:
        """A {} in the file's name is a new number each time."""
        numbers = itertools.count()

        def speed(way: Way) -> float:
            url = f"http://{HOST}/repo/{file.format(next(numbers))}"
            return size / way.download(url, size) / 1e6

        ours, theirs = turns(ROUNDS, partial(speed, gate), partial(speed, peer))
        name = "Squid" if peer is squid else "apt-cacher-ng alone"
        row(work, "MB/s", ours, name, theirs, at_least=goal)

    cacher = rig.apt_cacher()
    compare("512 MiB, direct", squid, "large/file", LARGE, 1)
    compare("A 512 MiB package, cached", cacher, "large/same.deb", LARGE, 0.5)
    compare("A 512 MiB package, first fetch", cacher, "large/{}.deb", LARGE, 0.5)
    compare("500 packages of 64 KiB, cached", cacher, "medium/[1-500].deb", MEDIUM, 0.5)
    compare("500 packages of 64 KiB, first fetch", cacher, "medium/{}-[1-500].deb", MEDIUM, 0.5)


def rules(rig: Rig, gate: Way, squid: Way) -> None:
    instance = rig.instance
    for number, (kind, (rule, url, spread)) in enumerate(RULES.items()):
        ways = []
        for count in (10, 10_000):
            allow = [{"url": rule % n, "budget": "1 GB"} for n in range(1, count + 1)]
            file = instance.path("policy.yaml")
            file.write_text(yaml.safe_dump({"version": 1, "allow": allow, "hosts": PINS}))
            way = rig.gate(f"rules-{number}-{count}", file)
            ways.append(partial(way.load, url, spread=min(count, spread)))
        few, many = (figures("cost", loads) for loads in turns(ROUNDS, *ways))
        row(f"A GET under 10,000 {kind}", "µs of CPU", many, "10", few, at_most=SAME_COST)

    def reload() -> float:
        file.write_text(file.read_text().replace("1 GB", "2 GB", 1))
        return milliseconds(partial(instance.cli, "reload", check=True))

    def start(policy: object) -> float:
        return milliseconds(partial(instance.cli, "run", "--policy", policy, "true", check=True))

    many, none = turns(ROUNDS, partial(start, file), partial(start, "no-network"))
    row("`run -- true` with 10,000 rules", "ms", many, "none", none)
    row("`reload` with 10,000 rules", "ms", *turns(ROUNDS, reload))


def sandboxes(rig: Rig, gate: Way, squid: Way) -> None:
    policy = model.encode(loading.load(rig.instance.policy(POLICY)))
    with (
        closing(rig.daemon("crowded")) as instance,
        closing(client.connect(instance.state, start=False)) as daemon,
    ):
        among = rig.gate("bench", POLICY, instance)
        for number in range(199):
            daemon.call(control.Create(name=f"s{number}", policy=policy), control.Created)
        alone, crowded = turns(2 * ROUNDS, *(partial(way.load, API) for way in (gate, among)))
        for number in range(199):
            daemon.call(control.Kill(f"s{number}"), control.Done)
    alone, crowded = figures("cost", alone), figures("cost", crowded)
    row("A GET among 200 sandboxes", "µs of CPU", crowded, "alone", alone, at_most=SAME_COST)


def main() -> None:
    """The arguments name the parts to run; by default, all."""
    parts = {part.__name__: part for part in (small, tls, downloads, sandboxes, rules)}
    with workplace() as folder, ExitStack() as stack:
        rig = Rig(folder, stack)
        gate, squid = rig.gate("bench", POLICY), rig.squid()
        for name in sys.argv[1:] or parts:
            parts[name](rig, gate, squid)


if __name__ == "__main__":
    main()
