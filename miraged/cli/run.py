"""Runs a command in a new sandbox, which ends when the command does.

Its stdio, terminal, signals and exit code pass through. miraged itself writes only to stderr, and
exits 125 on its own errors, 126 if the command cannot be run and 127 if it is not found.

  miraged run -- python3 -c 'print(6 * 7)'
  miraged run --policy apt --rootfs ./root --evidence ./bundle -- apt-get update
  miraged run --policy agent.yaml --mount .:/work:rw --workdir /work --user agent -- bash
"""

import argparse

from miraged import startup, transient
from miraged.cli import _options

ERROR_EXIT = USAGE_EXIT = 125
TAKES_COMMAND = True


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- CMD..."
    _options.add_sandbox_options(parser, named=False)
    _options.add_prove_option(parser)
    parser.add_argument("argv", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def main(args: argparse.Namespace) -> int:
    command = _options.command_of(args.argv)
    with transient.early(args.state_dir):
        with startup.importing():
            from miraged.cli import _request, _session

        return _session.run(args.state_dir, _request.create_request(args, command))
