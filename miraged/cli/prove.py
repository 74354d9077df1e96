"""Makes a sandbox, shows that each way out of it is blocked, and ends it.

Each probe runs three times: from a twin with no control, where a canary must see it; from a twin
with only the control under test; and from the real zone. A path that was not live proves nothing,
and is `not_live`. Exits 0 only if no proof failed and every required one held; otherwise 1, or 125
if the proofs could not run. `run --prove` does the same in an agent's own sandbox.
"""

import argparse
import contextlib
from collections import Counter

import msgspec

from miraged import client, control
from miraged.cli import _options, _request, say
from miraged.cli._narrator import Narrator

ERROR_EXIT = USAGE_EXIT = 125


def configure(parser: argparse.ArgumentParser) -> None:
    _options.add_sandbox_options(parser, named=False)
    parser.add_argument("--json", action="store_true", help="print the proofs as JSON")


def main(args: argparse.Namespace) -> int:
    args.prove = True
    request = _request.create_request(args, [])
    request.owned = True
    with contextlib.closing(client.connect(args.state_dir, start=True)) as daemon:
        created = daemon.call(request, control.Created)
        ended = created.refused or daemon.call(control.Kill(created.run, 0), control.Ended)
    proofs = created.proofs
    if args.json:
        fields = ("name", "zone", "layer", "outcome", "required", "detail")
        listed = [{name: getattr(proof, name) for name in fields} for proof in proofs]
        print(msgspec.json.encode({"run": created.run, "proofs": listed}).decode())
    else:
        width = max(len(proof.name) for proof in proofs)
        for proof in proofs:
            print(f"{proof.outcome:9} {proof.name:{width}}  {proof.detail}")
        outcomes = Counter(proof.outcome for proof in proofs)
        say(f"run {created.run}: " + ", ".join(f"{n} {what}" for what, n in outcomes.items()))
    Narrator().check(ended)
    return 1 if created.refused else 0
