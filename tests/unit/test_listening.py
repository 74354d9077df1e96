"""The ring is read at once after a denial, and in batches otherwise."""

import asyncio
import os

import pytest

from miraged.daemon import listening


class Ring:
    """Always readable."""

    def __init__(self, denials):
        self.ring_fd = os.eventfd(1)
        self.denials, self.reads = denials, 0

    def drain(self):
        self.reads += 1
        return self.denials


async def reads(denials):
    ring = Ring(denials)
    listener = listening.Listening(ring)
    for _ in range(20):
        await asyncio.sleep(0)
    listener.close()
    before = ring.reads
    for _ in range(20):
        await asyncio.sleep(0)
    os.close(ring.ring_fd)
    assert ring.reads == before
    return before


@pytest.mark.parametrize(
    ("denials", "rest", "often"), [(True, 60, True), (False, 60, False), (False, 0, True)]
)
def test_only_a_batch_with_no_denial_is_followed_by_a_rest(monkeypatch, denials, rest, often):
    monkeypatch.setattr(listening, "REST", rest)
    count = asyncio.run(reads(denials))
    assert count > 5 if often else count == 1
