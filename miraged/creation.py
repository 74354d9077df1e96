"""From the options of a sandbox, on the command line or in Python, to the request for it."""

import contextlib
import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import msgspec

from miraged import control, exposure
from miraged.errors import MiragedError
from miraged.evidence.records import Mount
from miraged.paths import image_root, plain
from miraged.policy import loading, model
from miraged.zones.messages import Root

StrPath = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """All but `limits` are options of `miraged create`."""

    policy: StrPath | model.Policy | None
    name: str | None
    evidence: StrPath | None
    rootfs: StrPath | None
    image: StrPath | None
    mounts: Sequence[str | Mount]
    env: Mapping[str, str]
    user: str | None
    workdir: str | None
    labels: Mapping[str, str]
    prove: bool
    limits: Mapping[str, int | float]  # Each applies unless the policy's own is tighter.


def variables(env: Mapping[str, str]) -> dict[bytes, bytes]:
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise MiragedError(f"the variable {name!a} has a bad name, or a NUL in its value")
    return {os.fsencode(name): os.fsencode(value) for name, value in env.items()}


def _checked(state_dir: Path, value: StrPath) -> Path:
    path = Path(os.path.expanduser(plain(value))).absolute()
    exposure.refuse_planted_links(state_dir, path)
    return path


def _host_path(state_dir: Path, value: StrPath) -> str:
    return plain(os.path.realpath(_checked(state_dir, value)))


def _mount(state_dir: Path, value: str | Mount) -> Mount:
    if isinstance(value, str):
        rest, _, mode = value.rpartition(":")
        source, _, target = (rest if mode in ("ro", "rw") else value).rpartition(":")
        if not source or not target.startswith("/"):
            raise MiragedError(f"the mount {value!r} is not SRC:/DST or SRC:/DST:rw")
        value = Mount(source, target, mode == "rw")
    return Mount(
        _host_path(state_dir, value.source), os.path.normpath(plain(value.target)), value.writable
    )


def _limited(policy: model.Policy, limits: Mapping[str, int | float]) -> model.Policy:
    try:
        asked = msgspec.to_builtins(msgspec.convert(dict(limits), model.Limits))
    except msgspec.ValidationError as error:
        raise MiragedError(f"bad limits: {error}") from None
    tighter = {
        name: min(value, getattr(policy.limits, name) or value)
        for name, value in asked.items()
        if value
    }
    limited = copy.copy(policy)
    limited.limits = msgspec.structs.replace(policy.limits, **tighter)
    return limited


def request(state_dir: Path, options: Options, held: contextlib.ExitStack) -> control.Create:
    """Keep `held` open until the daemon has answered."""
    if unknown := sorted(options.keys() - Options.__optional_keys__):
        raise TypeError(f"a sandbox has no option {unknown[0]!r}")
    policy, rootfs, image = options.get("policy"), options.get("rootfs"), options.get("image")
    if rootfs is not None and image is not None:
        raise MiragedError("give a root or an image, not both")
    if isinstance(options.get("mounts"), str):
        raise TypeError("`mounts` takes a list")
    root = Root(
        rootfs=None if rootfs is None else _host_path(state_dir, rootfs),
        mounts=[_mount(state_dir, mount) for mount in options.get("mounts", ())],
        user=plain(options.get("user") or "root"),
    )
    policy_file = ""
    if not isinstance(policy, model.Policy):
        policy_file = loading.file_of(None if policy is None else os.fspath(policy))
        if policy and os.path.isfile(policy):  # An agent must not write the policy of its next run.
            root.read_only = [_host_path(state_dir, policy)]
        policy = loading.load(None if policy is None else os.fspath(policy))
    evidence, workdir = options.get("evidence"), options.get("workdir")
    create = control.Create(
        name=options.get("name") or "",
        policy=model.encode(_limited(policy, options.get("limits", {}))),
        root=root,
        env=variables(options.get("env", {})),
        workdir=plain(workdir) if workdir else "",
        labels={plain(k): v and plain(v) for k, v in options.get("labels", {}).items()},
        evidence="" if evidence is None else plain(_checked(state_dir, evidence)),
        prove=options.get("prove", False),
        policy_file=policy_file,
    )
    if image is not None:
        _checked(state_dir, image)
        _apply_image(create, state_dir, plain(image), options, held)
    return create


def _apply_image(
    create: control.Create, state_dir: Path, name: str, options: Options, held: contextlib.ExitStack
) -> None:
    from miraged.images.store import Images

    image = Images(state_dir).hold(name, held)
    settings = image.settings
    create.image = image.digest
    create.image_env = variables(dict(line.partition("=")[::2] for line in settings.env or ()))
    create.workdir = os.path.join("/", settings.working_dir or "", create.workdir)
    create.root.rootfs = str(image_root(state_dir, image.digest))
    create.root.user = options.get("user") or settings.user or "root"
    create.root.folders = [create.workdir]
