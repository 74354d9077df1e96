"""The control API: every request that the daemon takes, and its answers.

The daemon says Hello, then answers each request in turn, or Refused. Notices may come in between.
"""

from typing import Literal

import msgspec

from miraged.evidence.records import AnyRecord, End, Proof
from miraged.wire import Message
from miraged.zones.messages import Program, Root

VERSION = 1
SOCKET = "control.sock"


class Create(Message, kw_only=True):
    """Answered by Created, once the sandbox is whole and its start is in the ledger."""

    name: str = ""
    policy: bytes
    root: Root = msgspec.field(default_factory=Root)
    env: dict[bytes, bytes] = {}
    workdir: str = ""
    labels: dict[str, str] = {}
    evidence: str = ""  # Where the bundle goes when the sandbox ends.
    command: list[bytes] = []  # The first that it will run, for the start record.
    owned: bool = False  # The sandbox ends with the caller, who is sent its notices.
    prove: bool = False
    policy_file: str = ""  # What a reload reads again.
    image: str = ""  # The digest of the image that root.rootfs was unpacked from.
    image_env: dict[bytes, bytes] = {}


class Attach(Message):
    """Descriptor: a pidfd of any of the container's processes. Answered by Attached."""

    sandbox: Create  # Its name, policy, labels, evidence and command count.
    wrapped: bool = False  # The runtime wrapper has prepared it, and it has not begun.


class Detach(Message):
    """Answered by Ended."""

    sandbox: str


class Execute(Message):
    """Descriptor: the caller's channel to the command; see zones/messages.py. Answered by Done."""

    sandbox: str  # Here and below, a name or a run id.
    program: Program


class Watch(Message):
    """Asks for a sandbox's denials, alerts, changes of state and end. Answered by Done."""

    sandbox: str


class List(Message):
    pass


class Freeze(Message):
    sandbox: str
    frozen: bool


class Kill(Message):
    """Answered by Ended, then Done."""

    sandbox: str
    exit_code: int | None = None  # Of the sandbox's command, if that is what ended it.


class Flush(Message):
    """Answered by Done when all that has happened is in the logs, and its notices are sent."""


class Sync(Message):
    """Answered by Done when all that has happened is under a signed checkpoint."""


class Reload(Message):
    """Answered by Reloaded."""


class Acknowledge(Message):
    alert: str


class Reloaded(Message):
    changes: list[str]


class Hello(Message):
    version: int
    pid: int
    transient: bool


class Done(Message):
    pass


class Refused(Message):
    message: str


class Created(Message):
    name: str
    run: str
    proofs: list[Proof] = []
    refused: "Ended | None" = None  # A proof did not hold, so the sandbox is already over.


class Attached(Message):
    name: str
    run: str
    certificate: bytes


class Status(msgspec.Struct):
    name: str
    state: Literal["running", "frozen"]
    run: str
    started: str
    command: list[str]
    labels: dict[str, str]
    allowed: int
    denied: int
    last_denial: str
    processes: int
    cpu_seconds: float
    memory: int | None  # None where the host has no memory controller.


class Listing(Message):
    sandboxes: list[Status]


class Notice(Message):
    record: AnyRecord


class Ended(Message):
    name: str
    end: End
    allowed: int  # These two leave out what proofs caused.
    denied: int
    alerts: int
    error: str = ""  # The evidence could not be written or exported.
    warning: str = ""  # It could not be anchored.


Request = (
    Create
    | Attach
    | Detach
    | Execute
    | Watch
    | List
    | Freeze
    | Kill
    | Flush
    | Sync
    | Reload
    | Acknowledge
)
Answer = Hello | Done | Refused | Created | Attached | Listing | Notice | Ended | Reloaded
