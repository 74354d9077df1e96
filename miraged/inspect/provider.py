"""The sandbox provider: one sandbox and one bundle for each sample."""

import asyncio
import contextlib
import errno
import os
import re
import secrets
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from inspect_ai.log import transcript
from inspect_ai.log._samples import sample_active
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    is_compose_yaml,
    is_dockerfile,
    sandboxenv,
    store,
)

import miraged
from miraged.api.errors import (
    CannotStartError,
    StoppedError,
    TimedOutError,
    TooLargeError,
)
from miraged.errors import MiragedError
from miraged.inspect import compose
from miraged.inspect.settings import MiragedConfig
from miraged.text import printable

if TYPE_CHECKING:  # Inspect imports this module on any system, and these need Linux.
    from miraged.creation import Options

Config = SandboxEnvironmentConfigType | None


def _settings(config: Config, metadata: Mapping[str, object]) -> MiragedConfig:
    if isinstance(config, MiragedConfig):
        found = config
    elif isinstance(config, ComposeConfig) or is_compose_yaml(config):
        found = compose.load(config, metadata)
    elif is_dockerfile(config):
        raise MiragedError(
            f"{config}: miraged does not support a Dockerfile: build it, and name the image "
            "in a compose file"
        )
    elif isinstance(config, str | None):
        found = MiragedConfig(policy=config)
    else:
        raise MiragedError(f"miraged cannot use a {type(config).__name__} as its configuration")
    policy = found.policy or os.environ.get("MIRAGED_POLICY") or None
    image = found.image or (None if found.rootfs else os.environ.get("MIRAGED_IMAGE") or None)
    return found.model_copy(update={"policy": policy, "image": image})


def identity(task: str, metadata: Mapping[str, object]) -> "Options":
    """The name, labels and bundle folder of the sample that is starting."""
    sample, active = str(metadata.get("__sample_id__", "")), sample_active()
    stem = "-".join(re.findall(r"[A-Za-z0-9_]+", f"{task[:30]} {sample[:20]}")).lstrip("_-")
    name = f"{stem or 'sample'}-{secrets.token_hex(4)}"
    log = active.log_location.removeprefix("file://") if active else ""
    beside = Path(log).parent if log and "://" not in log else Path("logs")
    labels = {"task": task, "sample": sample, "epoch": str(active.epoch if active else 1)}
    bundles = Path(os.environ.get("MIRAGED_EVIDENCE") or beside / "miraged").absolute()
    return {
        "name": name,
        "evidence": bundles / name,
        "labels": {f"inspect.{key}": printable(value) for key, value in labels.items()},
    }


@sandboxenv(name="miraged")
class MiragedSandbox(SandboxEnvironment):
    def __init__(self, box: "miraged.AsyncSandbox", bundle: str) -> None:
        super().__init__()
        self.box = box
        self.bundle = bundle
        self.trust = os.environ.get("MIRAGED_TRUST")
        self._verdict: miraged.Verdict | None = None
        self._service: asyncio.Task[miraged.Result] | None = None
        self._stop_told = False
        store().set("miraged", {"run": box.run, "bundle": bundle})

    @classmethod
    def config_files(cls) -> list[str]:
        names = [f"{stem}compose.{end}" for stem in ("", "docker-") for end in ("yaml", "yml")]
        return [*names, "Dockerfile"]  # To be refused, and not passed over.

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> MiragedConfig:
        return MiragedConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        settings, options = _settings(config, metadata), identity(task_name, metadata)
        options |= {
            "policy": settings.policy,
            "limits": settings.limits,
            "image": settings.image,
            "rootfs": settings.rootfs,
            "user": settings.user,
            "workdir": settings.workdir,
            "env": settings.env,
            "mounts": settings.mounts,
            "prove": settings.prove,
        }
        environment = cls(await miraged.AsyncSandbox(**options).start(), str(options["evidence"]))
        return {"default": environment._serving(settings)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: Config,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls)._clean_up(interrupted)

    async def _clean_up(self, interrupted: bool) -> None:
        await self.finish()
        if not interrupted and not self._stop_told:
            self.box.blocking.raise_if_stopped()

    async def finish(self) -> "miraged.Verdict":
        """Ends the sandbox and verifies its bundle. A scorer may call it."""
        if not self._verdict:
            if self._service:
                self._service.cancel()
            await self.box.close()
            self._verdict = verdict = await self.box.verify(self.trust)
            entry = {
                "run": self.box.run,
                "bundle": self.bundle,
                "verdict": verdict.headline,
                "exit_code": verdict.exit_code,
                "reasons": verdict.reasons(),
            }
            store().set("miraged", entry)
            transcript().info(entry, source="miraged")  # type: ignore[arg-type]
        return self._verdict

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,  # noqa: A002 - Inspect's name
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with self._translated():
            try:
                result = await self.box.exec(
                    cmd,
                    input=input or b"",
                    env=env,
                    user=user,
                    workdir=cwd,
                    timeout=timeout,
                    limit=limit,
                )
            except CannotStartError as error:
                if error.exit_code == 126 and str(error).endswith("Permission denied"):
                    raise PermissionError(errno.EACCES, "Permission denied", cmd[0]) from None
                return ExecResult(False, error.exit_code, "", f"{error}\n")
        code = result.exit_code
        return ExecResult(code == 0, code, _text(result.stdout), _text(result.stderr))

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with self._translated():
            await self.box.write_file(file, contents, user=user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with self._translated():
            data = await self.box.read_file(file, user=user, limit=limit)
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        if self._verdict:
            raise ConnectionError(f"the sandbox {self.box.name} has ended")
        words = ["miraged", "exec", "--state-dir", str(self.box.blocking.state_dir)]
        words += [*(["--user", user] if user else []), self.box.name, "--", "bash", "-l"]
        return SandboxConnection(type="miraged", command=shlex.join(words))

    def _serving(self, settings: MiragedConfig) -> Self:
        """Starts the service's own command, by Compose's rules for what overrides what."""
        entrypoint, command = settings.entrypoint, settings.command
        if entrypoint is None and (image := self.box.blocking.image):
            entrypoint = image.settings.entrypoint
            command = image.settings.cmd if command is None else command
        if argv := [*(entrypoint or ()), *(command or ())]:
            self._service = asyncio.create_task(self.box.exec(argv, limit=0))
            self._service.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        service = self._service
        failure = service and service.done() and not service.cancelled() and service.exception()
        if isinstance(failure, CannotStartError):
            raise MiragedError(f"the service's command did not start: {failure}")
        try:
            if isinstance(failure, StoppedError):  # Even a freeze that is over cost the service.
                raise failure
            yield
        except TimedOutError as error:
            output = _text(error.stdout + error.stderr)
            raise SandboxTimeoutError(str(error), output, reason="command") from None
        except TooLargeError:
            limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
            raise OutputLimitExceededError(limit, None) from None
        except StoppedError:  # Inspect takes this for no tool's error, so it ends the sample.
            self._stop_told = True
            raise


def _text(output: bytes) -> str:
    return output.decode(errors="replace")
