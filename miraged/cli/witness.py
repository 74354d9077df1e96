"""Serves as a witness for other hosts' ledgers (C2SP tlog-witness). Needs no root.

It remembers each ledger's newest checkpoint and cosigns only those that extend it. Run it on a
machine that the hosts' root cannot reach. Its key and memory are in the state folder's `witness`.
"""

import argparse
import signal
import sys
from pathlib import Path

from miraged import logs
from miraged.cli import add_state_dir, say
from miraged.errors import MiragedError, describe
from miraged.evidence.trust import Trust
from miraged.evidence.witness import Witness, witness_key
from miraged.evidence.witness_server import WitnessServer
from miraged.schema import parse_listen_address


def _address(text: str) -> tuple[str, int]:
    try:
        return parse_listen_address(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def configure(parser: argparse.ArgumentParser) -> None:
    add_state_dir(parser)
    parser.add_argument("--name", help="the name of a first key, such as witness.example.test")
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--print-key", action="store_true", help="print the verifier key, and exit")
    job.add_argument(
        "--logs",
        metavar="PATH",
        type=Path,
        help="a host's `miraged trust` output, or a folder with one such file for each host",
    )
    parser.add_argument(
        "--listen",
        metavar="ADDR:PORT",
        type=_address,
        default="127.0.0.1:7380",
        help="default: %(default)s",
    )


def main(args: argparse.Namespace) -> int:
    folder = args.state_dir / "witness"
    if args.print_key:
        print(witness_key(folder, args.name).key)
        return 0
    known = {origin: trust.logs for origin, trust in Trust.by_origin(args.logs).items()}
    witness = Witness(folder, args.name, known)
    try:
        server = WitnessServer(witness, *args.listen)
    except OSError as error:
        raise MiragedError(f"cannot listen on port {args.listen[1]}: {describe(error)}") from None
    logs.configure("witness")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with server:
        say(f"witness {witness.signer.key} is listening on port {server.server_address[1]}")
        server.serve_forever()
    return 0
