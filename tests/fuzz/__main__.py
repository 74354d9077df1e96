"""Fuzzes one parser: python -m tests.fuzz TARGET [libFuzzer's -flag=value...] [INPUT]

A target is a file in targets/ with `SEEDS` and `check(data)`, and perhaps `WORDS` to splice in.
What it learns, and any input that fails, is kept in .cache/fuzz/TARGET. INPUT replays one.
"""

import sys
from importlib import import_module
from pathlib import Path

import atheris

BOUNDS = ["-timeout=2", "-rss_limit_mb=512", "-max_len=16384"]  # For each input.


def main(name, *options):
    with atheris.instrument_imports(include=["miraged"]):
        target = import_module(f"tests.fuzz.targets.{name}")
    folder = Path(".cache/fuzz", name)
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.SEEDS):
        (corpus / f"seed{number}").write_bytes(seed)
    words = ["".join(f"\\x{byte:02x}" for byte in word) for word in getattr(target, "WORDS", ())]
    (folder / "words").write_text("".join(f'"{word}"\n' for word in words or ["\\x0a"]))
    flags = [*BOUNDS, f"-artifact_prefix={folder}/", f"-dict={folder}/words", *options]
    if all(option.startswith("-") for option in options):
        flags.append(str(corpus))
    atheris.Setup([sys.argv[0], *flags], target.check)
    atheris.Fuzz()


main(*sys.argv[1:])
