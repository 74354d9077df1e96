"""The table of controls: each claim, the code behind it, and the test that misses that code."""

import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Control(NamedTuple):
    claim: str
    file: str
    old: str
    new: str
    test: str


_TABLE = tomllib.loads(Path(__file__).with_name("controls.toml").read_text())
CONTROLS = [Control(claim, **row) for claim, row in _TABLE.items()]
