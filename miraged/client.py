"""The caller's side of the control API, which starts a daemon where one is needed."""

import contextlib
import errno
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from miraged import control, transient
from miraged.errors import MiragedError
from miraged.wire import Channel, Message

T = TypeVar("T", bound=Message)


class DaemonGoneError(MiragedError):
    pass


def require_root() -> None:
    if os.geteuid() != 0:
        raise MiragedError("this needs root, to make namespaces and load BPF programs: use sudo")


@contextlib.contextmanager
def socket_path(state_dir: Path) -> Iterator[str]:
    """A socket's address has room for 107 bytes, and the folder's path may be longer."""
    folder = os.open(state_dir, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{control.SOCKET}"
    finally:
        os.close(folder)


class Client:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)  # Whatever a caller has given socket.setdefaulttimeout.
        self.channel = Channel(sock, control.Answer)
        self.on_notice: Callable[[control.Notice | control.Ended], None] = lambda _: None
        self.hello = self._expect(control.Hello)
        if self.hello.version != control.VERSION:
            raise MiragedError("the daemon is another version of miraged: restart it")

    def call(self, request: Message, answer: type[T], fds: Sequence[int] = ()) -> T:
        with contextlib.suppress(ConnectionError):  # Reading will tell.
            self.channel.send(request, fds)
        return self._expect(answer)

    def receive(self) -> Message:
        try:
            message: Message = self.channel.receive()[0]
        except EOFError:
            raise DaemonGoneError("the daemon stopped before it answered; see its log") from None
        if isinstance(message, control.Refused):
            raise MiragedError(message.message)
        if isinstance(message, control.Notice | control.Ended):
            self.on_notice(message)
        return message

    def close(self) -> None:
        """A daemon that was only up for this caller has cleaned up and gone when this returns."""
        with contextlib.suppress(OSError, MiragedError):
            self.channel.sock.shutdown(socket.SHUT_WR)
            self.channel.sock.settimeout(transient.PATIENCE)
            while True:
                self.receive()
        self.channel.close()

    def _expect(self, answer: type[T]) -> T:
        while not isinstance(message := self.receive(), answer):
            pass
        return message


def try_connect(state_dir: Path) -> Client | None:
    sock = socket.socket(socket.AF_UNIX)
    try:
        with socket_path(state_dir) as path:
            sock.connect(path)
        return Client(sock)
    except (FileNotFoundError, ConnectionError, DaemonGoneError):
        sock.close()
        return None


def _start_daemon(state_dir: Path) -> Client | None:
    try:
        return Client(sock) if (sock := transient.start(state_dir)) else None
    except DaemonGoneError:
        raise MiragedError(f"the daemon did not start; see {state_dir / transient.LOG}") from None


def connect(state_dir: Path, *, start: bool) -> Client:
    require_root()
    deadline = time.monotonic() + transient.PATIENCE
    # A daemon that was started early waits on its first connection, so that one must be taken.
    while transient.is_early(state_dir) or not (client := try_connect(state_dir)):
        if not start:
            raise DaemonGoneError(f"no daemon is up on {state_dir}; `miraged daemon` starts one")
        if client := _start_daemon(state_dir):
            break
        if time.monotonic() > deadline:
            raise OSError(errno.ETIMEDOUT, "its lock is held, and no daemon answers", state_dir)
        time.sleep(0.01)
    return client


def operate(state_dir: Path) -> contextlib.closing[Client]:
    """For commands on a sandbox. One that has outlived its daemon gets a new daemon."""
    require_root()
    if client := try_connect(state_dir):
        return contextlib.closing(client)
    if not any(state_dir.glob("sandboxes/*.json")):
        raise MiragedError(f"there is no sandbox, and no daemon is up on {state_dir}")
    return contextlib.closing(connect(state_dir, start=True))


def sync(state_dir: Path) -> None:
    """Brings the evidence on disk up to date, if a daemon is up."""
    if client := try_connect(state_dir):
        with contextlib.closing(client):
            client.call(control.Sync(), control.Done)
