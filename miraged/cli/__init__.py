"""The command line. Each command is a module, imported only when it is the one asked for.

A module has a docstring (its help), `configure(parser)` and `main(args) -> int`, and may set
`ERROR_EXIT`, its exit code for miraged's own errors, `USAGE_EXIT`, and `TAKES_COMMAND`
if its `argv` is a command to run.
"""

import argparse
import gc
import importlib
import os
import sys
from pathlib import Path
from typing import NoReturn

from miraged import __version__
from miraged.errors import MiragedError, describe
from miraged.paths import DEFAULT_STATE_DIR, default_state_dir
from miraged.text import printable

COMMANDS = {
    "run": "run a command in a new sandbox",
    "create": "make a lasting sandbox",
    "exec": "run a command in a lasting sandbox",
    "ps": "list sandboxes",
    "top": "watch sandboxes and alerts",
    "alerts": "list, show or sign off alerts",
    "reload": "apply changed policies and settings",
    "freeze": "stop every process in a sandbox where it stands",
    "thaw": "let a frozen sandbox go on",
    "kill": "end a sandbox",
    "images": "list unpacked images, or prune them",
    "attach": "contain a container that something else started",
    "detach": "let an attached container go",
    "prove": "show that each way out is live, and then blocked",
    "events": "print the records of runs",
    "bundle": "export a run's evidence",
    "trust": "print this host's public keys as a trust file",
    "keys": "replace the key that signs this host's ledger",
    "verify": "check a bundle, offline",
    "report": "make one HTML page from a bundle",
    "witness": "cosign other hosts' ledgers",
    "collect": "verify and keep the evidence of a fleet of hosts",
    "policy": "check a policy, ask what it decides, or learn one",
    "replay": "run the cache detectors over recorded series",
    "daemon": "run the service in the foreground",
    "doctor": "say what this host can enforce, and how to mend what it cannot",
    "demo": "show the whole story, offline",
}


class _Parser(argparse.ArgumentParser):
    usage_exit = 2

    def error(self, message: str) -> NoReturn:
        self.exit(self.usage_exit, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")


def add_state_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--state-dir",
        metavar="DIR",
        type=lambda value: Path(value).absolute(),
        default=default_state_dir(),
        help=f"the instance's keys, logs and socket ($MIRAGED_STATE_DIR, or {DEFAULT_STATE_DIR})",
    )


def say(message: str, line_end: str = "\n") -> None:
    """miraged's own words go to stderr, and never carry a terminal escape."""
    lines = line_end.join(map(printable, message.split("\n")))
    print(f"miraged: {lines}", end=line_end, file=sys.stderr, flush=True)


def _choose(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="miraged",
        description="Contains AI agents on a Linux host, and proves that it did.",
        epilog="commands:\n" + "\n".join(f"  {name:9}{what}" for name, what in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        usage="miraged [--state-dir DIR] COMMAND ...",
    )
    parser.add_argument("--version", action="version", version=f"miraged {__version__}")
    add_state_dir(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    chosen = parser.parse_args(argv)
    if not chosen.command:
        parser.print_help(sys.stderr)
        parser.exit(2)
    if chosen.command[0] not in COMMANDS:
        parser.error(f"there is no command {chosen.command[0]!r}")
    return chosen


def _fill_stdio() -> None:
    """A closed one would be taken by the next file or socket to be opened."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115 - for the process's life


def main() -> int:
    _fill_stdio()
    chosen = _choose(sys.argv[1:])
    name, *argv = chosen.command
    try:
        module = importlib.import_module(f"miraged.cli.{name}")
    except (ImportError, AttributeError):
        if sys.platform == "linux":
            raise
        say(f"{name} needs Linux")
        return 2
    parser = _Parser(
        prog=f"miraged {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.usage_exit = getattr(module, "USAGE_EXIT", 2)
    module.configure(parser)
    # argparse would drop a later `--`, which is the command's own.
    cut = argv.index("--") if "--" in argv and hasattr(module, "TAKES_COMMAND") else len(argv)
    args = parser.parse_args(argv[:cut], argparse.Namespace(state_dir=chosen.state_dir))
    if cut < len(argv):
        args.argv += argv[cut + (not args.argv) :]
    try:
        code: int = module.main(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (MiragedError, OSError) as error:
        say(describe(error))
        return getattr(module, "ERROR_EXIT", 1)
    except KeyboardInterrupt:
        return 130
    gc.freeze()  # Or the exit would spend milliseconds looking for garbage.
    return code
