"""What a new sandbox is made of, and what its start record says of it."""

import os
from hashlib import sha256

import msgspec

from miraged import __version__
from miraged.addresses import GATE_V4
from miraged.daemon.host import Host
from miraged.daemon.sandbox import Sandbox
from miraged.evidence.records import FORMAT_VERSION, Start
from miraged.gate import routes
from miraged.kernel.layout import Rule
from miraged.kernel.linux import boot_id
from miraged.policy.model import Policy
from miraged.text import text
from miraged.zones import rules
from miraged.zones.messages import Root

LAYERS = ["namespaces", "seccomp", "socket hooks", "veth filter", "gate"]


def workload_rules(policy: Policy) -> list[Rule]:
    return rules.for_workload(routes.permitted(policy))


def workload_root(sandbox: Sandbox) -> Root:
    request = sandbox.saved.request
    return msgspec.structs.replace(
        request.root,
        files={"/etc/resolv.conf": f"nameserver {GATE_V4}\n".encode(), **request.root.files},
        certificate=sandbox.saved.authority.certificate,
        read_only=request.root.read_only + [request.evidence] * bool(request.evidence),
    )


def start_record(sandbox: Sandbox, host: Host) -> Start:
    request, enforcer = sandbox.saved.request, host.enforcer
    audit = sandbox.policy.mode == "audit"
    return Start(
        version=FORMAT_VERSION,
        miraged=__version__,
        name=sandbox.name,
        command=[text(word, limit=1 << 17) for word in request.command],
        mode=sandbox.policy.mode,
        policy_digest=sha256(request.policy).hexdigest(),
        bpf_digest=enforcer.loaded.digest,
        boot_id=boot_id(),
        kernel=os.uname().release,
        root="image" if request.image else request.root.rootfs or "default",
        image=request.image,
        user=request.root.user,
        mounts=request.root.mounts,
        labels=request.labels,
        enforced=[layer for layer in LAYERS if not (audit and layer == "gate")]
        + [f"limits.{key}: {value}" for key, value in sandbox.limits.items()],
        not_enforced=["gate"] * audit + ["limits.memory"] * ("memory" not in sandbox.limits),
        sensors=["processes", "command lines"][: 1 + enforcer.sees_commands] + host.sensing.sensors,
    )
