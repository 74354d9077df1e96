"""What sensing costs: a compile with the sensor on, off and uncontained, and the analyst's CPU."""

import random
import subprocess
import time
from contextlib import ExitStack

from benchmarks.channels import link
from benchmarks.common import BARE, cpu_seconds, row, workplace
from tests.support.instance import Instance

# Timed by a shell that stays, so that starting a command is not counted.
COMPILER = """
while read; do
    began=$EPOCHREALTIME; gcc -O2 -pipe -S -o /dev/null $0/channel.c; echo $began $EPOCHREALTIME
done
"""
ROUNDS = 12
ROUND_SECONDS = 7  # The sensor's ticks come and go in this time, so each round holds their share.


def compile_once(shell: subprocess.Popen[str]) -> float:
    print(file=shell.stdin, flush=True)
    began, ended = map(float, shell.stdout.readline().split())
    return ended - began


def totals(shells: list[subprocess.Popen[str]]) -> list[float]:
    """Short compiles in shuffled turns, so that a busy moment hits all alike."""
    spent, end = dict.fromkeys(shells, 0.0), time.monotonic() + ROUND_SECONDS
    while time.monotonic() < end:
        for shell in random.sample(shells, len(shells)):
            spent[shell] += compile_once(shell)
    return list(spent.values())


def main() -> None:
    with workplace() as folder, ExitStack() as held:
        fixtures, shells = link.build(folder / "fixtures"), []
        on, off = (Instance(folder / s, detection={"sensor": s}) for s in ("auto", "none"))
        for instance in (on, off):
            held.callback(instance.start().close)
            instance.create("compiler", "--mount", f"{fixtures}:{fixtures}")
            shells.append(
                instance.popen("exec", "compiler", "--", "bash", "-c", COMPILER, fixtures)
            )
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        bare = subprocess.Popen(["bash", "-c", COMPILER, fixtures], text=True, env=BARE, **pipes)
        shells.append(bare)
        for shell in shells:
            held.enter_context(shell)
        totals(shells)  # Until the sensor is armed and the analyst is up.
        analyst = on.child("miraged.analyst")
        before = cpu_seconds(analyst)
        rounds = [totals(shells) for _ in range(ROUNDS)]
        share = (cpu_seconds(analyst) - before) / ROUNDS / ROUND_SECONDS
    for beside, column in (("`sensor: none`", 1), ("uncontained", 2)):
        slower = [100 * (each[0] / each[column] - 1) for each in rounds]
        row(f"A sensed compile, beside {beside}", "% slower", slower, at_most=1)
    row("The analyst meanwhile", "% of a core", [100 * share])


if __name__ == "__main__":
    main()
