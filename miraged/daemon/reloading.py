"""Reads the settings and each sandbox's policy again. All of it takes effect, or none of it."""

import asyncio
import contextlib
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import msgspec

from miraged.containers.container import Container
from miraged.daemon import admission, config, systemd
from miraged.daemon.sandbox import Sandbox
from miraged.daemon.supervisor import Supervisor
from miraged.errors import MiragedError, describe
from miraged.evidence.records import Reload
from miraged.policy import loading, model

# What a zone was built with.
_FIXED_IN_POLICY = ("proxy", "group", "limits")


class _Change(NamedTuple):
    sandbox: Sandbox
    policy: model.Policy
    secrets: dict[str, bytes]
    file_digest: str


def _differing(old: msgspec.Struct, new: msgspec.Struct, keys: tuple[str, ...]) -> str:
    return ", ".join(key for key in keys if getattr(old, key) != getattr(new, key))


class Reloader:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._host = supervisor.host
        self._lock = asyncio.Lock()

    async def reload(self) -> list[str]:
        """Returns what changed, in words."""
        async with self._lock, contextlib.AsyncExitStack() as stack:
            stack.enter_context(systemd.reloading())
            running = self._supervisor.running
            try:
                settings = await asyncio.to_thread(self._read_settings)
                changes = await asyncio.to_thread(lambda: [self._read(box) for box in running])
            except (MiragedError, OSError) as error:
                raise MiragedError(f"nothing was changed: {describe(error)}") from None
            said = ["the settings changed"] * (settings != self._host.config)
            self._host.config = settings
            for change in changes:
                if not change.sandbox.ending:
                    said += await self._apply(change)
            await self._supervisor.tend_cgroups()
            await self._host.recorder.checkpoint()
            return said

    def _read_settings(self) -> config.Config:
        old, new = self._host.config, self._host.read_config()
        fixed = tuple(key for key in old.__struct_fields__ if key not in config.RELOADABLE)
        if keys := _differing(old, new, fixed):
            raise MiragedError(f"a change to {keys} needs a restart, which sandboxes outlive")
        return new

    def _read(self, sandbox: Sandbox) -> _Change:
        request, policy = sandbox.saved.request, sandbox.policy
        digest = admission.file_digest(request.policy_file)
        if digest not in ("", sandbox.saved.file_digest):
            self._require_out_of_reach(Path(request.policy_file))
            policy = loading.load(request.policy_file)
            if keys := _differing(sandbox.policy, policy, _FIXED_IN_POLICY):
                raise MiragedError(f"{request.policy_file}: a change to {keys} needs a new sandbox")
            if isinstance(sandbox.zone, Container):
                sandbox.zone.check(policy)
                admission.check_proxy(policy, self._host.state_dir)
            else:
                admission.check_policy(request, policy, self._host.state_dir)
        return _Change(sandbox, policy, admission.read_secrets(policy), digest)

    def _require_out_of_reach(self, path: Path) -> None:
        """An editor that saves by renaming leaves the new file unguarded for a moment."""
        for sandbox in list(self._supervisor.sandboxes.values()):
            zone = getattr(sandbox, "zone", None)
            writable = [m.source for m in sandbox.saved.request.root.mounts if m.writable]
            if any(map(path.is_relative_to, writable)) or (
                isinstance(zone, Container) and not sandbox.passive and zone.can_write(path)
            ):
                raise MiragedError(f"{path} is in a mount that {sandbox.name} can write to")

    async def _apply(self, change: _Change) -> list[str]:
        sandbox, saved = change.sandbox, change.sandbox.saved
        old, new = saved.request.policy, model.encode(change.policy)
        saved.file_digest = change.file_digest
        if old == new and change.secrets == sandbox.secrets:
            return []
        said = f"{sandbox.name}: its secrets changed"
        if old != new:
            before, after = sha256(old).hexdigest(), sha256(new).hexdigest()
            mode = change.policy.mode
            sandbox.record(
                [Reload(old_digest=before, new_digest=after, mode=mode, policy=new.decode())]
            )
            said = f"{sandbox.name}: policy {before[:12]} is now {after[:12]}"
            saved.reloaded = True
        await self._supervisor.change_policy(sandbox, change.policy, change.secrets)
        return [said]
