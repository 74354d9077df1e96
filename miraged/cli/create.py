"""Makes a lasting sandbox and prints its run id. `exec` runs commands in it; `kill` ends it.

miraged create --name build --policy apt --rootfs ./root
"""

import argparse
import contextlib

from miraged import client, control
from miraged.cli import _options, _request
from miraged.cli._narrator import Narrator

ERROR_EXIT = USAGE_EXIT = 125


def configure(parser: argparse.ArgumentParser) -> None:
    _options.add_sandbox_options(parser, named=True)
    _options.add_prove_option(parser)


def main(args: argparse.Namespace) -> int:
    request = _request.create_request(args, [])
    with contextlib.closing(client.connect(args.state_dir, start=True)) as daemon:
        created = daemon.call(request, control.Created)
    Narrator().proved(created)
    print(created.run)
    return 0
