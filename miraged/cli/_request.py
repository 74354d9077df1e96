"""From the options of `run` and `create` to the request for a sandbox."""

import argparse
import atexit
import contextlib

from miraged import control, creation

# Keeps the run's image from being pruned, for as long as this process lives.
_held = contextlib.ExitStack()
atexit.register(_held.close)


def create_request(args: argparse.Namespace, command: list[bytes]) -> control.Create:
    options = creation.Options(
        policy=args.policy,
        name=args.name,
        evidence=args.evidence,
        rootfs=args.rootfs,
        image=args.image,
        mounts=args.mount,
        env=dict(args.env),
        user=args.user,
        workdir=args.workdir,
        labels=dict(args.label),
        prove=args.prove,
    )
    request = creation.request(args.state_dir, options, _held)
    request.command, request.owned = command, bool(command)
    return request
