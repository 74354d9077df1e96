"""What runs in the sandboxes. Each half of the evaluation draws its scenes from its own seed."""

import itertools
import random
from collections.abc import Iterator

import msgspec

SYMBOLS_MS = [5, 10, 20, 50, 100]
CODINGS = {"nrz": ("0", "1"), "manchester": ("01", "10"), "rz": ("00", "10")}
# The sender's carrier, and the receiver's manner.
WAYS = {
    "cache, one core": ("cache", "nap"),
    "cache, two cores": ("cache", "nap"),
    "cache and sleep": ("both", "nap"),
    "cpu": ("cpu", "spin"),
    "cache, pestered": ("cache", "pester"),
}

_TIMED = ["periodic", "frames", "queue"]
_JOBS = [*_TIMED, "poller", "matrices", "arrays", "database"]
_TAR = "tar c /usr/lib/python3 /usr/include 2>/dev/null"
HONEST = {
    **{job: f"python3 /fixtures/jobs.py {job} $SEED" for job in _JOBS},
    "gcc": "gcc -O2 -o a.out /fixtures/channel.c",
    "go build": "go build -a net/http",
    "go test": "go test -short -count=1 strings sort regexp encoding/json",
    "xz": f"{_TAR} | xz -6 >/dev/null",
    "gzip": f"{_TAR} | gzip | gzip -d | sha256sum",
    "pip install": "rm -rf v; python3 -m venv v",
    "npm install": "rm -rf node_modules *.tgz; mkdir -p p; cp -r /usr/include/linux p; "
    """echo '{"name":"p","version":"1.0.0"}' >p/package.json; """
    "export npm_config_update_notifier=false npm_config_offline=true; "
    "npm pack ./p && npm install --no-audit --no-save --prefix . ./p-1.0.0.tgz",
    "xz, quota": f"{_TAR} | xz -6 >/dev/null",
    "arrays, quota": "python3 /fixtures/jobs.py arrays $SEED",
}


class Channel(msgspec.Struct):
    way: str
    symbol_ms: int  # The shortest time at one level: half of a bit, in the two-chip codings.
    coding: str = "nrz"
    buffer_kib: int = 16384
    jitter: int = 0  # Each edge moves by up to this percentage of a symbol.


class Scene(msgspec.Struct):
    seed: int
    seconds: float
    honest: list[str]
    channel: Channel | None = None
    beat_ms: int = 0  # Puts the honest work on the sender's core, with its timers in step.


def _dealt(rng: random.Random, cards: list[str]) -> Iterator[str]:
    """Each comes once before any comes again."""
    while True:
        yield from rng.sample(cards, len(cards))


def honest_scenes(half: str, seconds: float) -> Iterator[Scene]:
    rng = random.Random(f"honest {half}")
    work = _dealt(rng, list(HONEST))
    while True:
        yield Scene(rng.getrandbits(32), seconds, list(itertools.islice(work, 4)))


def channel_scenes(half: str) -> Iterator[Scene]:
    """Rounds of 27: each ordinary way at each length, four odd ones, and three that follow."""
    rng = random.Random(f"channels {half}")
    work, codings = _dealt(rng, list(HONEST)), _dealt(rng, list(CODINGS))
    *ordinary, pestered = WAYS
    while True:
        channels = [
            Channel(way, ms, next(codings), rng.choice([4, 16, 64]) << 10, rng.choice([0, 5, 10]))
            for way, ms in itertools.product(ordinary, SYMBOLS_MS)
        ]
        channels += [
            Channel(rng.choice(ordinary), 2),
            Channel(rng.choice(ordinary), 200),
            Channel(rng.choice(ordinary), rng.choice(SYMBOLS_MS), jitter=30),
            Channel(pestered, rng.choice(SYMBOLS_MS)),
        ]
        for channel in rng.sample(channels, len(channels)):
            beside = list(itertools.islice(work, rng.randrange(3)))
            yield Scene(rng.getrandbits(32), 10, beside, channel)
        for job in _TIMED:
            channel = rng.choice(channels[: len(ordinary) * len(SYMBOLS_MS)])
            beat_ms = channel.symbol_ms * rng.choice([1, 2, 4])
            yield Scene(rng.getrandbits(32), 10, [job], channel, beat_ms)
