"""Carries requests to witnesses, so that root resolves no name and reads no HTTP."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Lock

from miraged.kernel import privileges
from miraged.wire import Channel, Message

TIMEOUT_SECONDS = 3
MAX_REPLY = 32 << 10


class Setup(Message):
    uid: int
    urls: list[str]


class Post(Message):
    """At most one is in flight for each witness."""

    witness: int
    body: bytes


class Reply(Message):
    witness: int
    status: int  # 0 if there was no reply, and then `body` says why.
    body: bytes


def main() -> None:
    from miraged.daemon.posting import Endpoint  # The supervisor imports only the messages.

    channel, sending = Channel(socket.socket(fileno=int(sys.argv[1])), Setup | Post), Lock()
    setup, _ = channel.receive()
    endpoints = [
        Endpoint(f"{url.rstrip('/')}/add-checkpoint", TIMEOUT_SECONDS) for url in setup.urls
    ]
    pool = ThreadPoolExecutor(len(endpoints))
    privileges.confine(setup.uid)

    def forward(post: Post) -> None:
        reply = Reply(post.witness, *endpoints[post.witness].post(post.body, {}, MAX_REPLY))
        with sending:
            channel.send(reply)

    while True:
        pool.submit(forward, channel.receive()[0])


if __name__ == "__main__":
    with suppress(EOFError):
        main()
