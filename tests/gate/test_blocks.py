"""Blocks and their marks, with no gate around them."""

import random

import msgspec
import pytest

from miraged.gate.blocks import Blocks, Marks
from miraged.gate.limits import BLOCK

FIRST, LAST = random.Random(1).randbytes(BLOCK), b"the rest"


@pytest.fixture
def marks():
    made = Marks()
    made.add(FIRST, False)
    made.add(LAST, True)
    return msgspec.msgpack.decode(msgspec.msgpack.encode(made), type=Marks)


@pytest.mark.parametrize("step", [1000, BLOCK - 1, BLOCK, 3 * BLOCK])
def test_blocks_do_not_depend_on_how_the_body_arrives(step):
    body, blocks = FIRST * 2, Blocks()
    pieces = [body[at : at + step] for at in range(0, len(body), step)]
    cut = [block for piece in pieces for block in blocks.feed(piece, False)]
    assert [*cut, *blocks.feed(b"", True)] == [(FIRST, False), (FIRST, True)]


def test_a_block_matches_only_in_its_own_place(marks):
    tries = [(n, block, last) for n in range(3) for block in (FIRST, LAST) for last in (0, 1)]
    assert [each for each in tries if marks.match(*each)] == [(0, FIRST, 0), (1, LAST, 1)]


def test_a_changed_bit_or_length_does_not_match(marks):
    for bit in random.Random(2).sample(range(8 * BLOCK), 200):
        changed = bytearray(FIRST)
        changed[bit // 8] ^= 1 << bit % 8
        assert not marks.match(0, changed, False)
    assert not marks.match(1, LAST + b"\0", True)


def test_no_two_packages_share_a_key():
    assert Marks() != Marks()
