"""What the supervisor and the gate say to each other. The supervisor trusts none of it further
than its type: a gate that misreports can neither sign nor change a kernel rule."""

import msgspec

from miraged.detect.findings import Finding
from miraged.detect.information import Account
from miraged.evidence.records import GateRecord
from miraged.wire import Message


class Authority(msgspec.Struct):
    """A run's certificate authority, in PEM. The supervisor keeps it across a gate's restart."""

    certificate: bytes
    key: bytes


class Configure(Message):
    """The first message. The gate drops to `uid`, then answers Ready."""

    uid: int
    extra_roots: bytes = b""  # PEM, trusted upstream beside the system's roots.
    outbound_proxy: str = ""  # An http:// URL.


class OpenSandbox(Message):
    """Descriptors: the TCP listener and the DNS datagram socket.

    Every TCP connection that the kernel permits arrives at the listener, whatever address and
    port were dialled; `getsockname` tells which. Answered by Opened.
    """

    sandbox: int
    policy: bytes
    authority: Authority
    secrets: dict[str, bytes]  # By the `file` that the policy names.
    proxy: str  # Which proxy zone serves it; a group's members share one. Empty for none.
    spent: dict[str, int] = {}  # From every Spent, when a new gate takes over.
    information: dict[str, Account] = {}


class ReloadSandbox(Message):
    """Swaps the policy, and ends whatever is under way that the new one forbids.

    Answered by Reloaded, after the records of what was ended.
    """

    sandbox: int
    policy: bytes
    secrets: dict[str, bytes]
    proxy: str


class CloseSandbox(Message):
    """The gate ends its connections, reports all that is left, then answers Closed."""

    sandbox: int


class Flush(Message):
    """The gate reports all that it holds, suppressed counts too, then answers Flushed."""


class ProxyUp(Message):
    """Descriptors: the TCP listener on the proxy zone's link, and the digest table's file.

    The proxy accepts connections by now. The file lasts exactly as long as the proxy's cache.
    """

    proxy: str
    generation: int
    port: int


class ProxyDown(Message):
    """The proxy did not start, or is gone. The next package asks for it again."""

    proxy: str
    reason: str


class ProxySockets(Message):
    """Descriptors: unconnected TCP sockets in the gateway namespace, to reach ZONE_V4 with."""

    proxy: str
    generation: int


class Ready(Message):
    pass


class Opened(Message):
    sandbox: int


class Reloaded(Message):
    sandbox: int


class Closed(Message):
    sandbox: int


class Flushed(Message):
    pass


class Report(Message):
    sandbox: int
    records: list[GateRecord]


class Spent(Message):
    """Bytes sent so far under each rule's cap, so that a gate's restart does not reset them.

    It has only the rules that changed since the last one.
    """

    sandbox: int
    spent: dict[str, int]
    information: dict[str, Account]  # The same, for each rule's budget.


class Found(Message):
    """An information detector's finding. Its culprit is the sandbox."""

    sandbox: int
    finding: Finding
    statistical: bool


class NeedProxy(Message):
    """Answered by ProxyUp or ProxyDown."""

    proxy: str


class NeedSockets(Message):
    """Answered by ProxySockets or ProxyDown."""

    proxy: str
    generation: int


class ProxyStalled(Message):
    """The supervisor stops the proxy, empties its cache and sends ProxyDown."""

    proxy: str
    generation: int


class ProxyLied(Message):
    """The supervisor alerts, freezes the proxy, empties its cache and sends ProxyDown."""

    proxy: str
    generation: int
    rule: str  # Starts with "proxy."
    figures: dict[str, str | int]


ToGate = (
    Configure
    | OpenSandbox
    | ReloadSandbox
    | CloseSandbox
    | Flush
    | ProxyUp
    | ProxyDown
    | ProxySockets
)
FromGate = (
    Ready
    | Opened
    | Reloaded
    | Closed
    | Flushed
    | Report
    | Spent
    | Found
    | NeedProxy
    | NeedSockets
    | ProxyStalled
    | ProxyLied
)
