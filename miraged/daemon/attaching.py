"""Takes on containers that something else started, and lets them go."""

import asyncio
import secrets
from pathlib import Path

import msgspec
import structlog

from miraged import control
from miraged.containers import container, group, survey
from miraged.containers.container import Container, SavedContainer
from miraged.daemon import admission, starting
from miraged.daemon.sandbox import Sandbox, Saved
from miraged.daemon.supervisor import Supervisor
from miraged.errors import MiragedError
from miraged.evidence.records import Start
from miraged.gate import authority
from miraged.gate.messages import Authority
from miraged.paths import overlap
from miraged.policy import model

_NAMESPACES = {"mnt", "pid", "ipc"}
_USER_NAMESPACE, _CA, _FROM_THE_START = "user namespace", "CA and proxy variables", "from the start"
_LAYERS = [*starting.LAYERS, _USER_NAMESPACE, _CA, _FROM_THE_START, "limits"]

log = structlog.get_logger()


def overlapping(supervisor: Supervisor, cgroup: Path) -> list[Sandbox]:
    return [
        box
        for box in supervisor.sandboxes.values()
        if box.saved.container and overlap(group.path_of(box.saved.container.cgroup), cgroup)
    ]


async def attach(supervisor: Supervisor, request: control.Attach, pidfd: int) -> Sandbox:
    """A refusal leaves the container as it was."""
    host, create = supervisor.host, request.sandbox
    policy = model.decode(create.policy)
    create.name = create.name or f"container-{secrets.token_hex(3)}"
    admission.check_name(create.name)
    container.check_policy(policy)
    host.reserve.require_room()
    files = [Path(credentials.file) for credentials in policy.credentials]
    found = await asyncio.to_thread(survey.survey, pidfd, host.state_dir, files)
    create.command = create.command or found.command
    held = SavedContainer(mode=policy.mode, cgroup=group.name_of(found.cgroup), netns=found.netns)
    saved = Saved(request=create, authority=authority.create("run"), owner=None, container=held)
    saved.file_digest = admission.file_digest(create.policy_file)
    keys = admission.read_secrets(policy)
    if policy.mode == "enforce":
        admission.check_proxy(policy, host.state_dir)
    async with supervisor.attaching:
        await _make_room(supervisor, create.name, found.cgroup)
        observed = overlapping(supervisor, found.cgroup)
        sandbox = supervisor.enrol(saved)
        sandbox.secrets = keys
        for other in observed:
            await supervisor.end(other, "attached")
    present = ["socket hooks", "veth filter", "gate"] * (policy.mode == "enforce")
    present += ["seccomp", _CA, _FROM_THE_START] * (request.wrapped and policy.mode == "enforce")
    present += ["namespaces"] * _NAMESPACES.isdisjoint(found.shared)
    present += [_USER_NAMESPACE] * ("user" not in found.shared)
    start = msgspec.structs.replace(
        _start_record(supervisor, sandbox, present), user=found.user, mounts=found.mounts
    )
    await _start(supervisor, sandbox, start)
    await supervisor.tend_cgroups()  # A watch may have paused it, and barred its link.
    return sandbox


async def observe(supervisor: Supervisor, name: str, cgroup: Path) -> None:
    """The caller holds `supervisor.attaching`."""
    request = control.Create(name=name, policy=model.encode(model.Policy(version=1, mode="audit")))
    held = SavedContainer(mode="observe", cgroup=group.name_of(cgroup))
    sandbox = supervisor.enrol(
        Saved(request=request, authority=Authority(b"", b""), owner=None, container=held)
    )
    await _start(supervisor, sandbox, _start_record(supervisor, sandbox, []))


async def detach(supervisor: Supervisor, name: str) -> control.Ended:
    sandbox = supervisor.find(name)
    sandbox.refuse_if_observed()
    if not isinstance(sandbox.zone, Container):
        raise MiragedError(f"miraged built {name}, so it cannot be detached; `kill` ends it")
    sandbox.zone.leaving = True
    await supervisor.tend_cgroups()  # A watch must bar its link before its own filters go.
    await sandbox.thaw("operator")
    ended = await supervisor.end(sandbox, "detached")
    await supervisor.tend_cgroups()
    return ended


async def take(supervisor: Supervisor, sandbox: Sandbox) -> None:
    assert sandbox.saved.container
    host = supervisor.host
    kit = await host.container_kit()
    sandbox.zone = zone = Container(sandbox.saved.container, kit, host.state_dir, sandbox.record)
    if not sandbox.log:  # An adopted one's span opens when the earlier daemon's has closed.
        sandbox.open_span(zone.enforced)
    await zone.take(sandbox.policy, sandbox.number)


async def _make_room(supervisor: Supervisor, name: str, cgroup: Path) -> None:
    """A container that is restarted may come back before its last run is signed off."""
    others = overlapping(supervisor, cgroup)
    for other in {*others, supervisor.sandboxes.get(name)}:
        if other and other.ending:
            await asyncio.shield(other.ending)
        elif other in others and not other.observed:
            raise MiragedError(f"{group.name_of(cgroup)} is already attached, as {other.name}")


async def _start(supervisor: Supervisor, sandbox: Sandbox, start: Start) -> None:
    recorder = supervisor.host.recorder
    try:
        if sandbox.saved.request.evidence:
            supervisor.reserve_evidence(sandbox)
        await take(supervisor, sandbox)
        sandbox.open_log(await recorder.begin(start, sandbox.saved.request.policy))
        await supervisor.serve(sandbox)
        if recorder.witnessing.required and not sandbox.passive:
            await recorder.witnessing.cosigned()
        supervisor.admit(sandbox)
    except BaseException:
        await supervisor.end(sandbox, "failed_start")
        raise
    log.info("attached", sandbox=sandbox.name, run=sandbox.saved.run)


def _start_record(supervisor: Supervisor, sandbox: Sandbox, present: list[str]) -> Start:
    assert sandbox.saved.container
    return msgspec.structs.replace(
        starting.start_record(sandbox, supervisor.host),
        root=f"cgroup {sandbox.saved.container.cgroup}",
        user="",
        enforced=[layer for layer in _LAYERS if layer in present],
        not_enforced=[layer for layer in _LAYERS if layer not in present],
    )
