"""`python -m miraged.analyst FD`, as the supervisor runs it."""

import os

# Before numpy starts a pool of threads, which would stay root.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import platform
import select
import socket
import sys
import time
from contextlib import suppress

import numpy as np
import numpy.fft  # numpy loads these two on first use, when they may no longer be readable.
import numpy.ma

from miraged.analyst.messages import Configure, Looked
from miraged.detect.channels import Judge
from miraged.detect.monitor import Monitor
from miraged.detect.samples import SAMPLE
from miraged.kernel import libbpf, linux, topology
from miraged.kernel.privileges import confine
from miraged.wire import Channel

_DRAINS_A_SECOND = 4


def main() -> None:
    channel = Channel(socket.socket(fileno=int(sys.argv[1])), Configure)
    given, (ring_fd,) = channel.receive()
    pending: list[bytes] = []
    ring = libbpf.Ring(ring_fd, pending.append)
    judge = Judge(given.settings, 1, topology.tick_ms(), given.sensor, topology.last_level())
    monitor = Monitor(judge, platform.machine())
    linux.unshare(linux.CLONE_NEWNET)
    confine(given.uid)
    hang_up = select.poll()  # On a busy host, the channel's number is too high for select.
    hang_up.register(channel, select.POLLIN)
    while True:
        for _ in range(_DRAINS_A_SECOND):
            if hang_up.poll(1000 / _DRAINS_A_SECOND):
                return
            now = time.monotonic_ns()
            ring.drain()
        samples = np.frombuffer(b"".join(pending), SAMPLE)
        pending.clear()
        channel.send(Looked(monitor.look(samples, now)))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main()
