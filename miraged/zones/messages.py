"""What is said to the launcher, and between a command's caller and the process that waits on it."""

from typing import Literal

import msgspec

from miraged.evidence.records import Mount
from miraged.wire import Message


class Root(msgspec.Struct):
    """What a zone sees. Paths on the host are absolute, with no links in them."""

    rootfs: str | None = None
    mounts: list[Mount] = []
    user: str = "root"
    read_only: list[str] = []  # Host paths that stay read-only even inside a writable mount.
    files: dict[str, bytes] = {}
    folders: list[str] = []  # Made where they are missing.
    certificate: bytes = b""  # Added to the system's trust store.


class Program(msgspec.Struct):
    argv: list[bytes]
    env: dict[bytes, bytes] = {}
    user: str = ""
    workdir: str = ""
    terminal: tuple[int, int] | None = None  # Rows and columns, for stdin and stdout.
    own_stderr: bool = True  # Otherwise it shares stdout's terminal or pipe.
    # Runs nothing: copies the file argv[-1] to stdout, or stdin to it. Its exit code is an errno.
    transfer: Literal["", "read", "write"] = ""


class Build(Message):
    """Descriptors: where to answer, the zone's cgroup, its network namespace."""

    root: Root
    scratch: str
    first_id: int
    tasks: int | None = None  # The most that it may have at once.


class Holding(Message):
    """Descriptor: the lock on a file that `placeholder.release` must remove in the end."""

    path: str


class Guarded(msgspec.Struct):
    """A folder that is mounted writable, and the paths within it that are read-only."""

    source: str
    inode: int
    paths: list[bytes]


class Built(Message):
    init: int
    writable: list[Guarded] = []


class Enter(Message):
    """Descriptors: the caller's channel, the zone's cgroup, a pidfd of its init."""

    program: Program
    guard_set_id: bool


class Streams(Message):
    """Descriptors: stdin and stdout (both the terminal, if there is one), then stderr if apart."""


class Signal(Message):
    number: int
    group: bool  # To the whole process group, as a terminal would send it.


class Exited(Message):
    code: int


class Failed(Message):
    message: str
    code: int = 125
