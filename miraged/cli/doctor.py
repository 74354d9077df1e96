"""Says what this host can enforce and sense, and how to mend what it cannot.

Exits 1 if anything that a sandbox needs is missing.
"""

import argparse

from miraged.cli import add_state_dir
from miraged.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    idle = "only check, with or without a daemon, that no sandbox or watch is left; else exit 1"
    parser.add_argument("--idle", action="store_true", help=idle)
    add_state_dir(parser)


def main(args: argparse.Namespace) -> int:
    from miraged import client
    from miraged.daemon import doctor

    if args.idle:
        client.require_root()
        left = list(doctor.holdings(args.state_dir))
        for line in left:
            print(f"miraged {printable(line)}")
        return int(bool(left))
    failed = False
    for state, subject, detail in doctor.examine(args.state_dir):
        print(f"{state:5} {subject:14} {printable(detail)}", flush=True)
        failed |= state == "FAIL"
    return int(failed)
