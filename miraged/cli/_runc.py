"""miraged-runc: an OCI runtime that is runc, with each container attached before it begins."""

import contextlib
import json
import sys

from miraged import startup
from miraged.cli import say
from miraged.containers.runc import Call
from miraged.errors import MiragedError, describe


def main() -> int:
    call = Call(sys.argv[1:])
    try:
        return _dispatch(call)
    except (MiragedError, OSError) as error:
        say(describe(error))
        if log := call.value("log"):  # Where an engine looks for the cause.
            entry = {"level": "error", "msg": f"miraged: {describe(error)}"}
            with contextlib.suppress(OSError), open(log, "a") as file:
                print(json.dumps(entry), file=file)
        return 1


def _dispatch(call: Call) -> int:
    if call.command == "restore":
        raise MiragedError("a checkpoint would run before it could be contained")
    if call.command == "delete":
        return call.delete()
    if call.command not in ("create", "start", "run", "exec") or call.flag("help", "h"):
        call.pass_on()
    if not call.container:
        raise MiragedError(f"{call.command} needs a container's id")

    with startup.importing():
        from miraged.containers import wrapper

    if call.command == "start":
        wrapper.start(call)
    if call.command == "exec":
        wrapper.execute(call)

    if call.command == "create":
        wrapper.create(call)
    return wrapper.run(call)
