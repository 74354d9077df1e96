"""Prints this host's public keys as a trust file, and makes the first key if there is none.

A reviewer adds the witnesses that they trust, and replaces `quorum none`.
"""

import argparse

from miraged.cli import add_state_dir
from miraged.daemon import config
from miraged.errors import MiragedError
from miraged.evidence.keyring import Keyring
from miraged.evidence.state import TPM_KEY, trust_file


def configure(parser: argparse.ArgumentParser) -> None:
    add_state_dir(parser)
    parser.add_argument(
        "--config", metavar="FILE", help="the daemon's settings, for their `origin`"
    )
    parser.add_argument("--tpm", action="store_true", help="print the TPM's public key instead")


def main(args: argparse.Namespace) -> int:
    if args.tpm:
        try:
            print((args.state_dir / TPM_KEY).read_text(), end="")
        except FileNotFoundError:
            raise MiragedError("there is no TPM key yet: start the daemon with `tpm:`") from None
        return 0
    Keyring(args.state_dir, config.load(args.state_dir, args.config).origin)
    print(trust_file(args.state_dir), end="")
    return 0
