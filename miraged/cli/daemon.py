"""Runs the service in the foreground, with its own log on stderr.

Sandboxes outlive it. While no daemon is up they have no network, and the next one adopts them.
`run` and `create` start a daemon by themselves when none is up; this one takes over from it.
"""

import argparse
import contextlib
import hashlib
import os
import signal
import time
from functools import partial
from pathlib import Path

from miraged import __version__, client, heap, startup, transient
from miraged.cli import add_state_dir
from miraged.errors import MiragedError

_FAILED = "service.failed"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="settings ($MIRAGED_CONFIG, STATE_DIR/config.yaml, /etc/miraged/config.yaml)",
    )
    parser.add_argument("--metrics", metavar="ADDR:PORT", help="serve Prometheus metrics here")
    add_state_dir(parser)


def _take_lock(state_dir: Path, *, evict: bool) -> None:
    deadline = time.monotonic() + transient.PATIENCE
    for lock in (transient.SERVICE_LOCK, transient.LOCK):
        while transient.try_lock(state_dir, lock) is None:
            _ask_to_leave(state_dir, evict)
            if time.monotonic() > deadline:
                raise MiragedError(f"another process holds the lock of {state_dir}")
            time.sleep(0.01)


def _ask_to_leave(state_dir: Path, evict: bool) -> None:
    if other := client.try_connect(state_dir):
        other.channel.close()
        pid = other.hello.pid
        if not other.hello.transient:
            raise MiragedError(f"a daemon (pid {pid}) is already up on {state_dir}")
        if not evict:
            raise MiragedError(
                f"the service last failed with these very settings, so the transient daemon "
                f"(pid {pid}) keeps its place. To try all the same, delete {state_dir / _FAILED}"
            )
        os.kill(pid, signal.SIGTERM)


def main(args: argparse.Namespace) -> int:
    heap.share()
    with startup.importing():
        from miraged.daemon import config, service

    client.require_root()
    read = partial(config.load, args.state_dir, args.config, args.metrics)
    # A service that cannot start must not cost a transient daemon its place again and again.
    settings = hashlib.sha256(f"{__version__} {read()!r}".encode()).hexdigest()
    failed = args.state_dir / _FAILED
    _take_lock(args.state_dir, evict=not (failed.exists() and failed.read_text() == settings))
    failed.unlink(missing_ok=True)
    try:
        service.serve(args.state_dir, read)
    except (MiragedError, OSError):
        with contextlib.suppress(OSError):
            failed.write_text(settings)
        raise
    return 0
