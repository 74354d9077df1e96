"""The launcher: forks on the supervisor's behalf.

Only a process with one thread can join a user namespace, and only a small one forks quickly. Its
children outlive it, so it sits in a cgroup outside the daemon's service.
"""

import contextlib
import os
import signal
import socket
import sys
import warnings  # noqa: F401 - os.execvpe imports it, which a forked child may not do

from miraged import startup

with startup.importing():
    from miraged.kernel import linux, seccomp
    from miraged.wire import Channel, close_all
    from miraged.zones import build, enter
    from miraged.zones.forking import close_all_but, fork
    from miraged.zones.messages import Build, Enter, Signal


def _start(request: Build | Enter, fds: list[int]) -> None:
    caller = Channel(socket.socket(fileno=fds[0]), Signal)

    def work() -> None:
        close_all_but(fds)
        # Nothing that waits on this process's stderr should have to wait for a zone.
        os.dup2(0, 2)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if isinstance(request, Build):
            build.build(request, caller, *fds[1:])
        else:
            enter.run(request, caller, *fds[1:])

    fork(work, caller)
    caller.close()
    close_all(fds[1:])


def main() -> None:
    supervisor = Channel(socket.socket(fileno=int(sys.argv[1])), Build | Enter)
    os.umask(0o022)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    seccomp.base_filter()  # Compiled once, here, and inherited.
    for brokered in (False, True):
        seccomp.set_id_filter(brokered=brokered)
    with contextlib.suppress(EOFError):
        while True:
            _start(*supervisor.receive())


if __name__ == "__main__":
    main()
