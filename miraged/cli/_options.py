"""The options that `run`, `create` and `exec` share."""

import argparse
import os

from miraged.cli import add_state_dir
from miraged.errors import MiragedError
from miraged.paths import plain


def _text(value: str) -> str:
    try:
        return plain(value)
    except MiragedError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _variable(value: str) -> tuple[str, str]:
    name, equals, content = value.partition("=")
    if not name or not (equals or name in os.environ):
        raise argparse.ArgumentTypeError(f"{value!r} is not K=V, nor a variable that is set here")
    return name, content if equals else os.environ[name]


def _label(value: str) -> tuple[str, str]:
    name, equals, content = _text(value).partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"{value!r} is not K=V")
    return name, content


def add_process_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--env", "-e", metavar="K=V", type=_variable, action="append", default=[],
        help="set a variable; K alone copies it from here. Nothing else is passed on")  # fmt: skip
    add("--user", "-u", metavar="U[:G]", type=_text, help="a name or number (default: root)")
    add("--workdir", "-w", metavar="D", type=_text, help="where to start (default: the home)")
    add_state_dir(parser)


def add_record_options(parser: argparse.ArgumentParser, *, named: bool) -> None:
    add = parser.add_argument
    add("--policy", "-p", metavar="P", help="a file, or a shipped policy (default: no network)")
    add("--name", metavar="N", type=_text, required=named, help="what to call the sandbox")
    add("--evidence", metavar="DIR", type=_text, help="where the bundle goes when the run ends")
    add("--label", metavar="K=V", type=_label, action="append", default=[],
        help="a note for the start record")  # fmt: skip


def add_sandbox_options(parser: argparse.ArgumentParser, *, named: bool) -> None:
    add_record_options(parser, named=named)
    add = parser.add_argument
    add("--rootfs", metavar="DIR", type=_text,
        help="a root, which is never changed (default: the host's /usr, read-only)")  # fmt: skip
    add("--image", metavar="FILE", type=_text,
        help="an OCI layout or `docker save` file as the root; or local:NAME")  # fmt: skip
    add("--mount", "-m", metavar="SRC:DST[:rw]", action="append", default=[],
        help="bring in a host folder or file, read-only unless :rw")  # fmt: skip
    add_process_options(parser)


def add_prove_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prove", action="store_true", help="run the proofs first, and start only if they hold"
    )


def command_of(words: list[str]) -> list[bytes]:
    if not words:
        raise MiragedError("give a command to run, after --")
    return list(map(os.fsencode, words))
