"""What the runtime wrapper does around runc's `create`, `start`, `run` and `exec`.

A container is attached between `create` and `start`. By then every engine has given it its network,
runc has dropped its capabilities, and nothing of its own has run.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from typing import NoReturn

import msgspec

from miraged import control
from miraged.addresses import GATE_V4
from miraged.containers import enrolment, execs, spec, trust
from miraged.containers.profile import Json
from miraged.containers.runc import ORIGINAL, Call
from miraged.errors import MiragedError
from miraged.kernel import layout, linux
from miraged.policy import model
from miraged.zones import environment

_PLAN, _UNATTACHED = "miraged.v1.json", "unattached"
_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGWINCH")


class _Plan(msgspec.Struct):
    """What `create` leaves for `start` and `exec`."""

    request: control.Create
    enforced: bool = False
    local_store: bool = False
    variables: dict[str, str] = {}


def create(call: Call) -> NoReturn:
    call.become(*_prepare(call))


def start(call: Call) -> NoReturn:
    _contain(call)
    call.pass_on()


def run(call: Call) -> int:
    """runc's own `run` leaves no moment at which to attach."""
    detached = call.flag("detach", "d")
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, not detached)
    words = _prepare(call)
    code, keep = subprocess.call(call.argv(*words), close_fds=False), False
    if code:
        shutil.rmtree(call.folder)
        return code
    try:
        pid = _contain(call)
        for name in () if detached else _FORWARDED:
            signal.signal(getattr(signal, name), lambda number, _: os.kill(pid, number))
        if code := subprocess.call(call.argv("start", call.container)):
            return code
        keep = detached or call.flag("keep")
        return 0 if detached else layout.exit_code(os.waitpid(pid, 0)[1])
    finally:
        if not keep:
            call.ask("delete", "--force", call.container)
            shutil.rmtree(call.folder)


def execute(call: Call) -> NoReturn:
    plan, path = _plan(call), call.value("process", "p")
    if (call.folder / _UNATTACHED).exists():  # runc allows an exec between `create` and `start`.
        raise MiragedError(f"the container {call.container} is not contained yet; start it first")
    if plan.enforced:
        first = spec.read(call.folder / "config.json")["process"]
        process = spec.read(Path(path)) if path else execs.from_flags(call, first)
        execs.check(call, first, process)
        if path:
            spec.set_variables(process, plan.variables)
            Path(path).write_text(json.dumps(process))
    if path:  # Given a process, runc never moves into the bundle.
        call.pass_on()
    call.become("exec", *call.options(), call.container, *call.program)


def _plan(call: Call) -> _Plan:
    try:
        return msgspec.json.decode((call.folder / _PLAN).read_bytes(), type=_Plan)
    except FileNotFoundError:
        raise MiragedError(f"no container {call.container!r} was created by miraged-runc") from None


def _prepare(call: Call) -> list[str]:
    """Returns the words that make runc create the container."""
    bundle, folder = Path(call.value("bundle", "b")).absolute(), call.folder
    if folder.exists() and not call.ask("state", call.container).returncode:
        raise MiragedError(f"there is already a container {call.container}")
    config = spec.read(bundle / "config.json")
    try:
        plan = _adapt(call, config)
        spec.relocate(config, bundle)
    except (AttributeError, KeyError, TypeError) as error:
        raise MiragedError(f"{bundle}/config.json is not an OCI configuration: {error!r}") from None
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _UNATTACHED).touch()
    (folder / ORIGINAL).unlink(missing_ok=True)
    (folder / ORIGINAL).symlink_to(bundle)
    (folder / "resolv.conf").write_text(f"nameserver {GATE_V4}\n")
    (folder / "resolv.conf").chmod(0o644)
    for name, content in (("config.json", config), (_PLAN, plan)):
        (folder / name).touch(0o600)  # A container's variables may be secrets.
        (folder / name).write_bytes(msgspec.json.encode(content))
    options = call.options("bundle", "b", "detach", "d", "keep", "no-subreaper")
    return ["create", f"--bundle={folder}", *options, call.container]


def _adapt(call: Call, config: Json) -> _Plan:
    settings, process = spec.settings(config, call.container), config["process"]
    if process.get("terminal") and not call.value("console-socket"):
        raise MiragedError('a terminal needs --console-socket; or set "terminal": false')
    short = call.container[:12] if re.fullmatch("[0-9a-f]{64}", call.container) else call.container
    name = settings.get(spec.NAME_KEY) or re.sub(r"[^\w.-]", "_", short).lstrip("_.-")[:63]
    file = spec.policy_file(call.policies, settings.get(spec.POLICY_KEY))
    plan = _Plan(enrolment.request(file, name, {"container": call.container}))
    plan.request.command = list(map(os.fsencode, process["args"]))
    policy = model.decode(plan.request.policy)
    if policy.mode == "enforce":
        plan.enforced = True
        spec.check_capabilities(spec.capabilities(process))
        ours = {k.decode(): v.decode() for k, v in environment.for_workload(policy, {}).items()}
        plan.variables = {k: v for k, v in ours.items() if k not in ("PATH", "LANG")}
        plan.variables |= dict.fromkeys(("no_proxy", "NO_PROXY"), spec.unproxied(config, policy))
        spec.set_variables(process, plan.variables)
        plan.local_store = spec.confine(config, call.folder / "resolv.conf")
    return plan


def _contain(call: Call) -> int:
    """Returns the container's pid. One that cannot be contained is ended before it begins."""
    plan, state = _plan(call), call.ask("state", call.container)
    if state.returncode or (found := json.loads(state.stdout))["status"] != "created":
        raise MiragedError(f"the container {call.container} is not waiting to be started")
    with contextlib.ExitStack() as undo:
        undo.callback(call.ask, "kill", call.container, "KILL")
        attached = enrolment.attach(call.state_dir, found["pid"], plan.request, wrapped=True)
        if plan.enforced:
            trust.install(found["pid"], attached.certificate, local=plan.local_store)
        (call.folder / _UNATTACHED).unlink(missing_ok=True)
        undo.pop_all()
    return int(found["pid"])
