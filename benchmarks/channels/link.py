"""Both ends of one test channel: their commands, and how much of the pattern arrived."""

import os
import random
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.channels.scenes import CODINGS, WAYS, Channel

HERE = Path(__file__).parent
OTHER_CPU, SENDERS_CPU = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))


def build(folder: Path) -> Path:
    """What a sandbox mounts at /fixtures."""
    folder.mkdir()
    for name in ("channel.c", "jobs.py"):
        (folder / name).write_bytes((HERE / name).read_bytes())
    subprocess.run(["gcc", "-O2", "-o", folder / "channel", folder / "channel.c"], check=True)
    return folder


class Link:
    def __init__(self, channel: Channel, seconds: float, seed: int, start_ns: int) -> None:
        self._code = CODINGS[channel.coding]
        count = int(seconds * 1000 / channel.symbol_ms / len(self._code[0]))
        self._bits = np.array(random.Random(seed).choices([0, 1], k=count))
        chips = "".join(self._code[bit] for bit in self._bits)
        carrier, manner = WAYS[channel.way]
        apart = channel.way == "cache, two cores"
        shared = f"{start_ns} {channel.symbol_ms * 1000}"
        self.sender = (
            f"/fixtures/channel send {shared} {SENDERS_CPU} {carrier} {channel.buffer_kib} "
            f"{channel.jitter} {chips}"
        )
        self.receiver = (
            f"/fixtures/channel watch {shared} {OTHER_CPU if apart else SENDERS_CPU} {manner} "
            f"{2048 if apart and channel.symbol_ms >= 20 else 256} {len(chips)}"
        )

    def errors(self, heard: str, first: int = 0) -> tuple[int, int]:
        """Bits wrong and bits heard, from bit `first`. The receiver knows the share of ones."""
        zero, one = (np.array(list(chips), int) for chips in self._code)
        scores = np.log1p(np.array(heard.split(), float)).reshape(-1, len(one)) @ (one - zero)
        sent = self._bits[first : first + len(scores)]
        return int(((scores > np.quantile(scores, 1 - sent.mean())) != sent).sum()), len(sent)
