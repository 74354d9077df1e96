"""A sandbox, for code that blocks."""

import contextlib
import errno
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn, Self, Unpack

from miraged import client, control, creation
from miraged.api import lingering
from miraged.api.command import Command
from miraged.api.errors import EndedError, FrozenError, TimedOutError, TooLargeError
from miraged.api.evidence import Trust, Verdict, verify
from miraged.creation import Options, StrPath
from miraged.errors import MiragedError
from miraged.evidence import bundle, state
from miraged.evidence.decoding import decode_records
from miraged.evidence.describe import describe
from miraged.evidence.records import End, Proof, Record, State
from miraged.evidence.stream import Stream
from miraged.images.store import Images
from miraged.paths import default_state_dir
from miraged.zones.messages import Program

MAX_OUTPUT = 10 << 20
MAX_FILE = 100 << 20
FILE_SECONDS = 600

_KILLED = 137


@dataclass(frozen=True)
class Result:
    exit_code: int  # 128 + the signal, if one ended the command.
    stdout: bytes
    stderr: bytes
    truncated: bool = False  # A stream passed its limit, so only its end is here.


def _bytes(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else data


class Sandbox:
    """A new sandbox, which any number of threads may use at once.

    It ends when it is closed, when nothing refers to it any more, or with this process.
    """

    def __init__(self, *, state_dir: StrPath | None = None, **options: Unpack[Options]) -> None:
        self.state_dir = Path(state_dir or default_state_dir()).absolute()
        self._frozen_by = ""
        self._ended: control.Ended | None = None
        self._closed = False
        self._closing = threading.Lock()
        with contextlib.ExitStack() as held, contextlib.ExitStack() as undo:
            request = creation.request(self.state_dir, options, held)
            request.owned = True
            # The daemon ends the sandbox when this connection closes.
            self._owner = client.connect(self.state_dir, start=True)
            undo.callback(self._owner.channel.close)
            created = self._owner.call(request, control.Created)
            if created.refused:
                failed = "; ".join(map(describe, filter(Proof.stops_the_run, created.proofs)))
                raise MiragedError(f"the proofs of run {created.run} did not hold: {failed}")
            undo.pop_all()
        self.name, self.run, self.proofs = created.name, created.run, created.proofs
        self._evidence = request.evidence
        self.image = Images(self.state_dir).about(request.image) if request.image else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def exec(
        self,
        command: str | Sequence[StrPath],
        *,
        input: str | bytes = b"",  # noqa: A002 - as in subprocess
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        workdir: str | None = None,
        timeout: float | None = None,
        limit: int = MAX_OUTPUT,
    ) -> Result:
        """Runs an argument list, or a string by `sh -c`. Keeps `limit` bytes of each stream."""
        words = ["sh", "-c", command] if isinstance(command, str) else command
        argv = list(map(os.fsencode, words))
        program = Program(argv, creation.variables(env or {}), user or "", workdir or "")
        return self._run(program, _bytes(input), limit, timeout)

    def read_file(self, path: StrPath, *, user: str | None = None, limit: int = MAX_FILE) -> bytes:
        """Raises the OSError that the sandbox's user would get, or TooLargeError."""
        return self._transfer("read", path, user, b"", limit)

    def write_file(self, path: StrPath, content: str | bytes, *, user: str | None = None) -> None:
        """Makes the folders above it too. Raises the OSError that the sandbox's user would get."""
        self._transfer("write", path, user, _bytes(content), 0)

    def events(self, *, follow: bool = False) -> Iterator[Record]:
        """The run's records from its start: up to now, or with `follow` up to its end."""
        for batch in self._batches(follow):
            yield from batch

    def bundle(self, destination: StrPath) -> Path:
        """Exports the evidence to a new or empty folder. It is complete only after `close`."""
        folder = bundle.check_destination(Path(destination))
        self._sync()
        bundle.export(self.state_dir, self.run, folder)
        return folder

    def verify(self, trust: StrPath | Trust | None = None) -> Verdict:
        """Verifies the run's bundle, by default against this host's own keys."""
        trust = trust or Trust.parse(self.trust_file())
        if self._closed and self._evidence:
            return verify(self._evidence, trust, self.run)
        with tempfile.TemporaryDirectory() as folder:
            return verify(self.bundle(folder), trust, self.run)

    def trust_file(self) -> str:
        """What `miraged trust` prints."""
        return state.trust_file(self.state_dir)

    def close(self) -> None:
        """Kills all in the sandbox, frozen or not, and signs the end of its log."""
        with self._closing:
            if self._closed:
                return
            try:
                self._kill(self._owner)
            except client.DaemonGoneError:
                self._owner.channel.close()
                self._owner = client.connect(self.state_dir, start=True)
                self._kill(self._owner)
            self._closed = True
            if self._owner.hello.transient:
                lingering.keep(self.state_dir, self._owner)
            else:
                self._owner.channel.close()
        if self._ended and self._ended.error:
            raise MiragedError(self._ended.error)

    def raise_if_stopped(self) -> None:
        """After `close`: raises if that found the sandbox frozen, or ended by an alert."""
        if self._frozen_by:
            self._raise_frozen(self._frozen_by)
        if self._ended and self._ended.end.cause != "killed":
            self._raise_ended()

    def _kill(self, daemon: client.Client) -> None:
        daemon.on_notice = self._hear
        try:
            with contextlib.suppress(MiragedError):  # For a freeze whose notice was dropped.
                daemon.call(control.Watch(self.run), control.Done)
            daemon.call(control.Kill(self.run), control.Done)
        except client.DaemonGoneError:
            if not self._ended:
                raise
        except MiragedError:  # Something else has ended it already.
            pass

    def _hear(self, message: control.Notice | control.Ended) -> None:
        match message:
            case control.Ended():
                self._ended = message
            case control.Notice(State(zone="workload", state=now, cause=cause)):
                self._frozen_by = cause if now == "frozen" else ""

    def _stop_if_frozen(self, message: control.Notice | control.Ended) -> None:
        match message:
            case control.Notice(State(zone="workload", state="frozen", cause=cause)):
                self._raise_frozen(cause)

    def _connect(self) -> client.Client:
        # A service's manager restarts it; only a transient daemon is ours to restart.
        daemon = client.connect(self.state_dir, start=self._owner.hello.transient)
        daemon.on_notice = self._stop_if_frozen
        return daemon

    def _run(self, program: Program, stdin: bytes, limit: int, timeout: float | None) -> Result:
        if self._closed:
            self._raise_ended()
        try:
            with contextlib.closing(Command(self._connect, self.run, stdin, limit)) as command:
                command.run(program, timeout)
        except (FrozenError, TimedOutError, client.DaemonGoneError):
            raise
        except MiragedError:
            self._require_running()
            raise
        if command.exit_code == _KILLED:
            self._require_running()
        out, err = command.stdout, command.stderr
        return Result(
            command.exit_code or 0, bytes(out), bytes(err), out.truncated or err.truncated
        )

    def _require_running(self) -> None:
        """A command that failed or was killed may only be the sign of a freeze or of the end."""
        try:
            with contextlib.closing(self._connect()) as daemon:
                daemon.call(control.Watch(self.run), control.Done)
        except FrozenError:
            raise
        except client.DaemonGoneError:
            pass
        except MiragedError:
            self.close()
            self._raise_ended()

    def _raise_ended(self) -> NoReturn:
        if self._ended:
            cause = self._ended.end.cause
        else:  # The daemon that would have told us was replaced.
            cause = next((r.cause for r in self.events() if isinstance(r, End)), "lost")
        raise EndedError(f"the sandbox {self.name} has ended ({cause})", cause) from None

    def _raise_frozen(self, cause: str) -> NoReturn:
        by = "the operator" if cause == "operator" else f"the alert {cause}"
        raise FrozenError(f"the sandbox {self.name} was frozen by {by}", cause) from None

    def _transfer(
        self,
        way: Literal["read", "write"],
        path: StrPath,
        user: str | None,
        data: bytes,
        limit: int,
    ) -> bytes:
        if b"\0" in (name := os.fsencode(path)):
            raise ValueError("embedded null byte")
        program = Program([f"miraged:{way}".encode(), name], user=user or "", transfer=way)
        result = self._run(program, data, limit, FILE_SECONDS)
        if result.truncated:
            raise TooLargeError(f"{path} is longer than the limit of {limit:,} bytes")
        if (code := result.exit_code) > 128:
            raise MiragedError(f"cannot {way} {path}: killed by signal {code - 128}")
        if code:
            why = "Not an ordinary file" if code == errno.ENXIO else os.strerror(code)
            raise OSError(code, why, os.fspath(path))
        return result.stdout

    def _sync(self) -> None:
        if not self._closed:
            client.sync(self.state_dir)

    def _batches(self, follow: bool) -> Iterator[list[Record]]:
        self._sync()
        for _, block in Stream(self.state_dir, self.run, follow).records():
            yield decode_records(block)
