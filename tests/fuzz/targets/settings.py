"""A daemon's settings load or name their line, and what loads is a fixed point."""

import re
from pathlib import Path

import msgspec

from miraged import yamlfile
from miraged.daemon.config import Config
from miraged.errors import MiragedError
from tests.fuzz.scratch import saved
from tests.fuzz.targets.policy import WORDS  # noqa: F401

_EXAMPLE = (Path(__file__).parents[3] / "deploy/config.yaml").read_bytes()
SEEDS = [
    part
    for part in re.split(rb"(?m)^(?=\w)", re.sub(rb"(?m)^#(?=\w|  )|^#.*| *#.*", b"", _EXAMPLE))
    if part.strip()
]


def check(data):
    try:
        config = yamlfile.load(saved(data), Config)
    except MiragedError as error:
        assert re.match(r".*input:\d+: ", str(error)) and str(error).encode()
        return False
    assert msgspec.json.decode(msgspec.json.encode(config), type=Config) == config
    return True
