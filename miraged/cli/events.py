"""Prints the records of every run that is kept, or of one, as far as they are checkpointed.

text     one line for each record
json     the records, each with its `run` id and `sandbox` name added
signed   records, ledger entries and checkpoints, for `miraged verify -`
ocsf     the records as OCSF 1.8 events, one a line, for a SIEM
"""

import argparse
import sys
from collections.abc import Iterator

from miraged import client
from miraged.cli import add_state_dir
from miraged.evidence import ocsf
from miraged.evidence.decoding import decode_records
from miraged.evidence.describe import describe
from miraged.evidence.entries import encode
from miraged.evidence.stream import Stream
from miraged.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add_state_dir(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on as records are added")
    parser.add_argument("--sandbox", metavar="N", help="a sandbox's name or a run's id")
    parser.add_argument("--format", choices=list(_FORMATS), default="text")


def _text(stream: Stream) -> Iterator[bytes]:
    for run, block in stream.records():
        name, records = printable(stream.names[run]), decode_records(block)
        yield "".join(f"{printable(r.time)} {name} {describe(r)}\n" for r in records).encode()


def _json(stream: Stream) -> Iterator[bytes]:
    for run, block in stream.records():
        opening = encode({"run": run, "sandbox": stream.names[run]})[:-1] + b","
        yield opening + block[1:].replace(b"\n{", b"\n" + opening)


def _ocsf(stream: Stream) -> Iterator[bytes]:
    for run, block in stream.records():
        source = ocsf.Source(stream.origin, run, stream.names[run])
        records = decode_records(block)
        yield b"".join(encode(ocsf.event(record, source)) + b"\n" for record in records)


_FORMATS = {"text": _text, "json": _json, "signed": Stream.signed, "ocsf": _ocsf}


def main(args: argparse.Namespace) -> int:
    client.sync(args.state_dir)
    for chunk in _FORMATS[args.format](Stream(args.state_dir, args.sandbox, args.follow)):
        sys.stdout.buffer.write(chunk)
        if args.follow:
            sys.stdout.buffer.flush()
    return 0
