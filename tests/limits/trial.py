"""Tries a limit on both sides, under caps, and checks that the manual states it."""

import resource
import signal
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from miraged.errors import MiragedError

KIB, MIB = 1 << 10, 1 << 20
MEMORY, CPU_SECONDS = 256 * MIB, 15

_DOCS = Path(__file__).parents[2] / "docs"


class Limit(NamedTuple):
    """`attempt(amount, *fixtures)` refuses by raising MiragedError, or by returning a string."""

    page: str
    stated: str
    last: int  # The last amount that is taken.
    attempt: Callable
    refusal: str
    step: int = 1  # From there to the first that is refused.

    def check(self, *fixtures):
        manual = " ".join((_DOCS / f"{self.page}.md").read_text().split())
        assert self.stated in manual, "the manual does not state it"
        assert not (outcome := self._outcome(self.last, fixtures)), outcome
        outcome = self._outcome(self.last + self.step, fixtures)
        assert self.refusal in outcome, outcome or "one more was taken"

    def _outcome(self, amount, fixtures):
        try:
            result = self.attempt(amount, *fixtures)
        except MiragedError as error:
            return str(error)
        return result if isinstance(result, str) else ""


def each(*rows):
    limits = [Limit(*row) for row in rows]
    return pytest.mark.parametrize("limit", limits, ids=[limit.stated for limit in limits])


def status(key, pid="self"):
    """A size from /proc, in bytes."""
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{key}:")[1].split()[0]) * KIB


@contextmanager
def capped():
    """On this process. CPU time, since other work on the machine does not move it."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("it took too long"))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + MEMORY, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
