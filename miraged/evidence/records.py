"""The records of a run's log. Strings that an agent chose have been through `text.text`."""

from typing import Literal, get_args

import msgspec

FORMAT_VERSION = 1

Zone = Literal["workload", "proxy"]
Verdict = Literal["allow", "deny", "would_deny"]
Severity = Literal["notice", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # From the least.
Figures = dict[str, str | int | float]
Outcome = Literal["held", "failed", "not_live"]
# What lasts is on record twice: "open" while it runs, then "close" with its totals.
Stage = Literal["", "open", "close"]


class Record(msgspec.Struct, tag_field="type", kw_only=True, omit_defaults=True, gc=False):
    """The log sets `seq` and `time` as it appends."""

    seq: int = -1
    time: str = ""


class Mount(msgspec.Struct):
    source: str
    target: str
    writable: bool


class Start(Record, tag="start", kw_only=True):
    version: int
    miraged: str
    name: str
    command: list[str]  # Empty for a lasting sandbox, whose commands are `command` records.
    mode: Literal["enforce", "audit"]
    policy_digest: str  # SHA-256 in hex, like every digest here.
    bpf_digest: str
    boot_id: str
    kernel: str
    root: str  # The --rootfs folder, "image", "default", or "cgroup NAME" for a container.
    image: str = ""  # sha256:HEX, the digest of the image's configuration.
    user: str
    mounts: list[Mount]
    labels: dict[str, str]
    enforced: list[str]
    not_enforced: list[str]
    sensors: list[str]


class Counts(msgspec.Struct):
    """The kernel's exact counts for a zone. Denials equal reported + suppressed + lost."""

    allowed_packets: int = 0
    allowed_bytes: int = 0
    denied: dict[str, int] = {}  # By reason.
    reported: int = 0
    suppressed: int = 0
    lost: int = 0


class Information(msgspec.Struct):
    """Bytes of new information that left under the rules that have a budget."""

    total: int
    rules: dict[str, int]


class End(Record, tag="end", kw_only=True):
    cause: str  # Such as exited, killed, lost or an alert's rule.
    exit_code: int | None
    policy_digest: str
    bpf_digest: str
    counts: dict[Zone, Counts]
    requests: dict[Verdict, int]  # The gate's decisions, recorded or suppressed.
    information: Information | None = None


class Decision(Record, kw_only=True):
    zone: Zone
    verdict: Verdict
    reason: str = ""  # Stable, and present unless allowed.
    quiet: bool = False  # The policy asks that this denial be neither printed nor scored.
    probe: bool = False  # Caused by a proof, not by the agent.


class Socket(Decision, tag="socket", kw_only=True):
    call: Literal["create", "connect", "sendmsg"]
    protocol: str
    address: str = ""
    port: int = 0
    pid: int
    comm: str
    command: str = ""  # The command line behind `pid`, where its exec is on record.


class Packet(Decision, tag="packet", kw_only=True):
    protocol: str
    source: str = ""
    address: str = ""
    port: int = 0
    size: int


class Request(Decision, kw_only=True):
    """A decision of the gate's. One that is denied says who asked, where the kernel knows."""

    source_port: int = 0
    pid: int = 0
    command: str = ""


class Dns(Request, tag="dns", kw_only=True):
    name: str
    qtype: str
    transport: Literal["udp", "tcp"]


class Http(Request, tag="http", kw_only=True):
    """One hop. A package has two: the workload's request, and the proxy's fetch under a grant."""

    method: str
    url: str
    rule: str = ""
    route: Literal["", "direct", "proxy", "cache"] = ""
    status: int = 0
    sent: int = 0
    received: int = 0
    sha256: str = ""  # Of a package's body.
    error: str = ""  # An allowed request that failed: an upstream error or a proxy fault.
    stage: Stage = ""


class Tunnel(Request, tag="tunnel", kw_only=True):
    kind: Literal["tls", "tcp"]
    host: str
    port: int
    rule: str = ""
    sent: int = 0
    received: int = 0
    error: str = ""
    stage: Stage = ""


class Suppressed(Record, tag="suppressed", kw_only=True):
    """Denials past the zone's reporting rate: counted exactly, not itemised. Not loss."""

    zone: Zone
    layer: Literal["kernel", "gate", "process"]
    count: int


class Lost(Record, tag="lost", kw_only=True):
    """Events that found the ring buffer full."""

    zone: Zone
    count: int


class Gap(Record, tag="gap", kw_only=True):
    """A process was down. Nothing denied could pass, but records may be missing."""

    process: Literal["supervisor", "gate"]
    since: str


class Command(Record, tag="command", kw_only=True):
    """A command that the operator started in a lasting sandbox."""

    command: list[str]
    user: str


class Exec(Record, tag="exec", kw_only=True):
    zone: Zone
    pid: int
    path: str
    command: str
    probe: bool = False


class Exit(Record, tag="exit", kw_only=True):
    zone: Zone
    pid: int
    exit_code: int | None = None  # 128 + the signal, if one ended it.
    probe: bool = False


class State(Record, tag="state", kw_only=True):
    """A zone's change of state, as the kernel confirmed it."""

    zone: Zone
    state: Literal["started", "frozen", "running", "stopped"]
    cause: str
    probe: bool = False


class Coverage(Record, tag="coverage", kw_only=True):
    """How well the channel detectors see the workload, from here until the next such record."""

    state: Literal["sampled", "under_sampled", "unwatched"]
    cause: str = ""


class Series(msgspec.Struct):
    unit: str
    step_ms: float
    values: list[int | None]  # None where there was no sample.


class Alert(Record, tag="alert", kw_only=True):
    id: str
    rule: str
    severity: Severity
    culprit: str
    peers: list[str]
    figures: Figures
    statistical: bool = False
    series: Series | None = None  # The stretch that the finding rests on.


class Ack(Record, tag="ack", kw_only=True):
    """The operator signed an alert off."""

    id: str


class Reload(Record, tag="reload", kw_only=True):
    old_digest: str
    new_digest: str
    mode: Literal["enforce", "audit"]
    policy: str  # The new one, whole: a bundle's policy file is the first.


class Proof(Record, tag="proof", kw_only=True):
    name: str
    zone: Zone
    layer: str  # namespace, seccomp, socket, veth or gate.
    outcome: Outcome
    required: bool
    detail: str

    def stops_the_run(self) -> bool:
        return self.outcome == "failed" or (self.required and self.outcome != "held")


KernelRecord = Socket | Packet | Exec | Exit
GateRecord = Dns | Http | Tunnel | Suppressed
_HostRecord = Lost | Gap | Coverage | Command | State | Alert | Ack | Reload | Proof
AnyRecord = Start | End | KernelRecord | GateRecord | _HostRecord
