"""From C to programs and maps in the kernel. bcc compiles once a boot, and libbpf loads."""

import contextlib
import os
import struct
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from miraged.errors import MiragedError
from miraged.kernel import cache, libbpf
from miraged.kernel.libbpf import Map
from miraged.paths import shipped

SYSTEM_PYTHON = "/usr/bin/python3"

_COMPILER = str(Path(__file__).with_name("compiler.py"))
_INSTRUCTION = struct.Struct("<BBhi")
_LOAD_WIDE, _FROM_MAP = 0x18, 1


class _Object(msgspec.Struct):
    """The compiler's answer."""

    maps: dict[int, libbpf.MapShape]  # By the number that stands for each in the instructions.
    programs: dict[str, bytes]
    used: list[str]


@dataclass
class Compiled:
    maps: dict[str, Map]
    programs: dict[str, int]

    def close(self) -> None:
        for fd in [*self.programs.values(), *(table.fd for table in self.maps.values())]:
            os.close(fd)


def load(
    source: str, programs: Mapping[str, tuple[int, int]], shared: Mapping[str, Map]
) -> Compiled:
    """`programs` gives each one's type and attach type. Maps in `shared` are not made again."""
    made = cache.remember([_COMPILER, source], _Object, partial(_compile, source))
    loaded = Compiled({}, {})
    with contextlib.ExitStack() as undo:
        for shape in made.maps.values():
            if shape.name not in shared:
                loaded.maps[shape.name] = Map.create(shape)
                undo.callback(os.close, loaded.maps[shape.name].fd)
        maps = {**shared, **loaded.maps}
        fds = {number: maps[shape.name].fd for number, shape in made.maps.items()}
        for name, types in programs.items():
            code = _link(made.programs[name], fds)
            loaded.programs[name] = libbpf.load_program(name, code, *types)
            undo.callback(os.close, loaded.programs[name])
        undo.pop_all()
    return loaded


def _link(code: bytes, fds: dict[int, int]) -> bytes:
    linked = bytearray(code)
    for number, (opcode, registers, _, value) in enumerate(_INSTRUCTION.iter_unpack(code)):
        if opcode == _LOAD_WIDE and registers >> 4 == _FROM_MAP:
            struct.pack_into("<i", linked, number * _INSTRUCTION.size + 4, fds[value])
    return bytes(linked)


def _compile(source: str) -> tuple[_Object, list[str]]:
    shim = shipped("bpf") / "shim"
    done = subprocess.run(
        [SYSTEM_PYTHON, "-I", _COMPILER, shim],
        input=source,
        capture_output=True,
        text=True,
        env={"PATH": os.defpath},
        check=False,
    )
    if done.returncode:
        raise MiragedError(f"cannot compile the BPF programs: {_cause(done.stderr)}")
    made = msgspec.json.decode(done.stdout, type=_Object)
    return made, [*made.used, _COMPILER, *map(str, shim.rglob("*.h"))]


def _cause(stderr: str) -> str:
    """The compiler's first error, or else the last thing that it said."""
    lines = stderr.strip().split("\n")
    if any("file not found" in line for line in lines):
        return "the kernel's user-space headers are missing: apt-get install linux-libc-dev"
    return next((line for line in lines if "error:" in line), lines[-1])
