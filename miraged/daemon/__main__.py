"""A transient daemon: `python -m miraged.daemon STATE_DIR LOCK_FD CALLER_FD`."""

import os
import socket
import sys
from pathlib import Path

from miraged import startup
from miraged.daemon import head_start


def main() -> None:
    state_dir, caller = Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[3]))
    for fd in sys.argv[2:]:
        os.set_inheritable(int(fd), False)
    head_start.begin()
    with head_start.ahead(), startup.importing():
        from miraged.control import Refused
        from miraged.daemon import config, service
        from miraged.errors import MiragedError, describe
        from miraged.text import storable
        from miraged.wire import Channel

    try:
        if named := os.environ.get("MIRAGED_CONFIG"):
            os.environ["MIRAGED_CONFIG"] = os.path.abspath(named)
        os.chdir("/")
        service.serve(state_dir, lambda: config.load(state_dir), caller)
    except (MiragedError, OSError) as error:
        if caller.fileno() < 0:
            sys.exit(describe(error))
        Channel(caller, None).send(Refused(storable(describe(error))))
    os._exit(0)  # The last caller is waiting, and there is nothing left to tidy.


if __name__ == "__main__":
    main()
