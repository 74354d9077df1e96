"""Honest work with a rhythm, for a sandbox's own Python: `jobs.py KIND SEED`.

BEAT in the environment gives its timer a start and a period, in seconds.
"""

import itertools
import os
import random
import sqlite3
import sys
import time
import zlib

import numpy as np

START, PERIOD = map(float, os.environ.get("BEAT", f"{time.time()} 0").split())


def every(seconds, work):
    """On an absolute schedule, as a timer or a frame loop is, so that the rhythm never drifts."""
    while True:
        work()
        time.sleep((START - time.time()) % seconds)


def periodic():
    block = np.ones(random.choice([1, 4, 16]) << 18)
    every(PERIOD or random.choice([0.005, 0.01, 0.02, 0.05, 0.1]), lambda: np.sqrt(block).sum())


def frames():
    scene = np.random.rand(1 << 20)
    every(
        PERIOD or 1 / random.choice([24, 30, 60]),
        lambda: np.sort(scene[: random.randrange(1 << 20)]),
    )


def queue():
    """Looks for work on a timer, and finds some at random: the nearest thing to a sender."""
    period, chance = PERIOD or random.choice([0.01, 0.02, 0.05, 0.1]), random.uniform(0.2, 0.7)
    data = random.randbytes(int(period * random.uniform(4e6, 30e6)))

    def poll():
        if random.random() < chance:
            zlib.compress(data[: int(len(data) * random.uniform(0.3, 1))])

    every(period, poll)


def poller():
    while True:
        time.monotonic()


def matrices():
    a = np.random.rand(*[random.choice([200, 500, 1000])] * 2)
    while True:
        np.linalg.inv(a @ a.T)


def arrays():
    size = random.choice([1, 4, 8]) << 20
    while True:
        x = np.random.rand(size)
        np.fft.rfft(np.cumsum(x * x + 1)[: size // 4])
        sum(range(random.randrange(2_000_000)))


def database():
    db = sqlite3.connect(":memory:")
    db.execute("create table t(k, v)")
    db.execute("create index i on t(k)")
    for turn in itertools.count():
        rows = ((random.random(), random.randbytes(100)) for _ in range(random.randrange(5000)))
        with db:
            db.executemany("insert into t values(?, ?)", rows)
            db.execute("select sum(length(v)) from t where k < ?", [random.random() / 9]).fetchall()
            db.execute("delete from t where rowid < ?", [turn * 2500 - 500_000])
        time.sleep(random.expovariate(100))


if __name__ == "__main__":
    random.seed(sys.argv[2])
    globals()[sys.argv[1]]()
