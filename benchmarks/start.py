"""`miraged run -- true` beside `srt true`, and contained installs beside bare ones."""

import os
import subprocess
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks import installs
from benchmarks.common import BARE, milliseconds, row, turns, workplace
from miraged.demo import mirror
from tests.support.instance import MIRAGED, Instance, until
from tests.support.machine import DEMO_DATA
from tests.support.upstream import Upstream

SRT = installs.NODE_MODULES / ".bin/srt"
TRUE = [MIRAGED, "run", "--", "true"]


def timed(argv: list[object], env: dict[str, str], cwd: str | None = None) -> float:
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    run = partial(subprocess.run, list(map(str, argv)), env=env, cwd=cwd, check=True, **quiet)
    return milliseconds(run)


def starts(folder: Path, up: Instance) -> None:
    def fresh() -> float:
        return timed(TRUE, Instance(tempfile.mkdtemp(dir=folder)).env)

    # An empty /run holds no compiled programs, as after a boot.
    rebooted = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none /run && exec "$@"', "-", *TRUE]
    down = Instance(folder / "down")
    srt = partial(timed, [SRT, "true"], {"PATH": os.environ["PATH"], "HOME": str(folder)})
    ways = partial(timed, TRUE, up.env), partial(timed, TRUE, down.env), fresh, srt
    warm, cold, new, theirs = turns(15, *ways)
    [first] = turns(3, partial(timed, rebooted, down.env))
    row("`run -- true`, daemon up", "ms", warm, "`srt true`", theirs, at_most=0.5)
    row("The same, no daemon", "ms", cold, "`srt true`", theirs, at_most=1)
    row("The same, and a new state folder", "ms", new, "`srt true`", theirs, at_most=1)
    row("The same, no daemon, first after a boot", "ms", first, "`srt true`", theirs)


def install(folder: Path, up: Instance, job: installs.Install) -> None:
    def bare() -> float:
        until(lambda: not any(up.state.glob("trash/*")))  # Or the deleting would slow this.
        home = tempfile.mkdtemp(dir=folder)
        return timed([*job.bare, job.script], {**BARE, "HOME": home}, home)

    run = [MIRAGED, "run", "-p", up.policy(job.policy), *job.flags, "--", "sh", "-c", job.script]
    ours, theirs = turns(3, partial(timed, run, up.env), bare)
    row(job.what, "ms", ours, "uncontained", theirs, at_most=1.2)


def main() -> None:
    """With arguments, only the installs whose rows hold one of them, or `true` for the starts."""
    wanted = sys.argv[1:] or [""]
    with (
        workplace() as folder,
        mirror.serving(DEMO_DATA / "mirror"),
        Upstream() as registry,
        closing(Instance(folder / "up").start()) as up,
    ):
        if {"", "true"} & set(wanted):
            starts(folder, up)
        for job in installs.each(registry):
            if any(word in job.what for word in wanted):
                install(folder, up, job)


if __name__ == "__main__":
    main()
