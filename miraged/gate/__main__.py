"""`python -m miraged.gate FD`, as the supervisor runs it.

Everything is imported before the gate gives up root, since it may be unable to read its own code
afterwards.
"""

import codecs
import os
import resource
import socket
import sys
from contextlib import suppress

from miraged import startup

with startup.importing():
    import uvloop

    from miraged import heap, logs
    from miraged.gate import authority
    from miraged.gate.dial import Outside
    from miraged.gate.messages import Configure
    from miraged.gate.service import serve
    from miraged.kernel.privileges import confine
    from miraged.policy.targets import public_suffix_file
    from miraged.wire import Channel


def _load_what_is_lazy() -> None:
    for name in ("idna", "punycode"):  # For ssl, and the public suffix list.
        codecs.lookup(name)
    public_suffix_file()
    authority.issue(authority.create("rehearsal"), "example.test")  # Parts of cryptography.


def main() -> None:
    heap.share()
    logs.configure("gate")
    _load_what_is_lazy()
    # The resolver must look up the name that was judged, with no search domain added to it.
    os.environ["LOCALDOMAIN"] = ""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sock = socket.socket(fileno=int(sys.argv[1]))
    settings, _ = Channel(sock, Configure).receive()
    # Before the event loop exists: libuv would set up io_uring, and abort once it was forbidden.
    confine(settings.uid)
    outside = Outside(settings.extra_roots, settings.outbound_proxy)
    uvloop.new_event_loop().run_until_complete(serve(sock, outside))


if __name__ == "__main__":
    with suppress(EOFError):
        main()
    # With nobody to report to, nothing more may pass, and a slow look-up must not delay that.
    os._exit(0)
