"""`make fuzz` is not run often, so this keeps its targets in step with the code."""

from importlib import import_module
from pathlib import Path

import pytest

TARGETS = sorted(path.stem for path in Path(__file__).with_name("targets").glob("*.py"))


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_accepts_each_of_its_seeds_and_refuses_noise(name):
    target = import_module(f"tests.fuzz.targets.{name}")
    assert [seed for seed in target.SEEDS if not target.check(seed)] == []
    assert not target.check(b"\xff" * 9)
