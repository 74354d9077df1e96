"""runc's command line, as far as the wrapper needs to understand it."""

import os
import shutil
import subprocess
from hashlib import sha256
from pathlib import Path
from typing import NoReturn

from miraged.errors import MiragedError
from miraged.paths import SEARCH_PATH, default_state_dir

# runc dials these from inside its bundle, so ours has a link to the caller's. An absolute path
# might not fit in a socket's address.
_SOCKETS, ORIGINAL = ("console-socket", "pidfd-socket"), "original"
_BUNDLES = Path("/run/miraged-runc")
_OWN = {"miraged-state-dir", "miraged-policies", "miraged-runc"}
_TAKE_A_VALUE = _OWN | {
    *("root", "log", "log-format", "criu", "rootless"),
    *("bundle", "b", "console-socket", "pid-file", "pidfd-socket", "preserve-fds"),
    *("process", "p", "cwd", "env", "e", "user", "u", "additional-gids", "g", "cap", "c"),
    *("process-label", "apparmor", "cgroup"),
}

Options = list[tuple[str, str | None]]


def _take_options(words: list[str]) -> Options:
    options: Options = []
    while words and words[0].startswith("-"):
        name, equals, value = words.pop(0).lstrip("-").partition("=")
        if not name:
            break
        if not equals and name in _TAKE_A_VALUE and words:
            equals, value = "=", words.pop(0)
        options.append((name, value if equals else None))
    return options


def _spell(options: Options, *without: str) -> list[str]:
    kept = ((name, value) for name, value in options if name not in without)
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in kept]


def _moved(name: str, value: str | None) -> str | None:
    if name in _SOCKETS and value and not value.startswith(("/", "@")):
        return f"{ORIGINAL}/{value}"
    return value


class Call:
    def __init__(self, argv: list[str]) -> None:
        words = list(argv)
        self._globals = _take_options(words)
        self.command, *self._tail = words or [""]
        words = list(self._tail)
        self._options = _take_options(words)
        self.container = words.pop(0) if words else ""
        if self.command != "exec":  # Only there do the words after the id belong to a program.
            self._options += _take_options(words)
        self.program = words
        self.state_dir = Path(self.value("miraged-state-dir") or default_state_dir()).absolute()
        self.policies = Path(self.value("miraged-policies") or "/etc/miraged/policies").absolute()

    def values(self, *names: str) -> list[str]:
        given = self._globals + self._options
        return ["true" if value is None else value for name, value in given if name in names]

    def value(self, *names: str) -> str:
        return ["", *self.values(*names)][-1]

    def flag(self, *names: str) -> bool:
        return self.value(*names).lower() in ("true", "t", "1")

    def options(self, *without: str) -> list[str]:
        """As runc must be given them in `folder`."""
        return _spell([(name, _moved(name, value)) for name, value in self._options], *without)

    @property
    def folder(self) -> Path:
        """The bundle that runc is given. The caller's own is never changed."""
        root = os.path.abspath(self.value("root") or "/run/runc")
        return _BUNDLES / sha256(os.fsencode(f"{root}\0{self.container}")).hexdigest()[:32]

    def argv(self, *words: str) -> list[str]:
        # Engines start a runtime with little or no environment.
        search = f"{os.environ.get('PATH') or SEARCH_PATH}:{SEARCH_PATH}"
        runc = shutil.which(self.value("miraged-runc") or "runc", path=search)
        if not runc:
            raise MiragedError("runc is missing: apt-get install runc, or give --miraged-runc")
        return [runc, *_spell(self._globals, *_OWN), *words]

    def ask(self, command: str, *words: str) -> subprocess.CompletedProcess[bytes]:
        argv = self.argv(command, *words)
        return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False)

    def become(self, *words: str) -> NoReturn:
        argv = self.argv(*words)
        os.execv(argv[0], argv)

    def pass_on(self) -> NoReturn:
        self.become(*filter(None, [self.command]), *self._tail)

    def delete(self) -> int:
        code = subprocess.call(self.argv(self.command, *self._tail))
        if not code or self.ask("state", self.container).returncode:
            shutil.rmtree(self.folder, ignore_errors=True)
        return code
