"""Runs a command in a sandbox that is already there, with the exit codes of `run`.

The sandbox's own --env, --user and --workdir apply unless they are given here.

  miraged exec build -- apt-get update
"""

import argparse
import contextlib

from miraged import client, control, creation
from miraged.cli import _options
from miraged.cli._session import Session
from miraged.errors import MiragedError
from miraged.zones.messages import Program

ERROR_EXIT = USAGE_EXIT = 125
TAKES_COMMAND = True


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] NAME -- CMD..."
    _options.add_process_options(parser)
    parser.add_argument("name", metavar="NAME", help="a sandbox's name or run id")
    parser.add_argument("argv", nargs="*", help=argparse.SUPPRESS)


def main(args: argparse.Namespace) -> int:
    argv = _options.command_of(args.argv)
    program = Program(argv, creation.variables(dict(args.env)), args.user or "", args.workdir or "")
    with (
        client.operate(args.state_dir) as daemon,
        contextlib.closing(Session(args.state_dir, daemon, args.name)) as session,
    ):
        session.call(control.Watch(args.name))
        code = session.execute(program)
        # The sandbox may have ended, and the command with it.
        with contextlib.suppress(MiragedError):
            session.call(control.Flush())
    return code
