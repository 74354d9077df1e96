"""Drives miraged as a user does: by its command line, on a state folder of its own."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import yaml

from miraged.client import try_connect

MIRAGED = str(Path(sys.executable).parent / "miraged")


def until(condition, seconds=20):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.02)
    return value


def select(records, kind, **fields):
    """Notices depend on the machine's load, so they are found only when asked for by name."""
    if kind == "alert" and not fields:
        records = [record for record in records if record.get("severity") != "notice"]
    return [r for r in records if r["type"] == kind and all(r.get(k) == fields[k] for k in fields)]


@dataclass
class Run:
    code: int
    stdout: str
    stderr: str
    bundle: Path

    @property
    def events(self):
        return list(map(json.loads, (self.bundle / "events.jsonl").read_bytes().splitlines()))

    def records(self, kind, **fields):
        return select(self.events, kind, **fields)


class Instance:
    def __init__(self, folder, **config):
        self.folder = Path(folder)
        self.state = self.folder / "state"
        self.state.mkdir(0o700, parents=True)
        self.env = {**os.environ, "MIRAGED_STATE_DIR": str(self.state)}
        self.daemon = None
        self._files = 0
        if config:
            self.configure(**config)

    def configure(self, **config):
        """Takes effect when a daemon next starts."""
        (self.state / "config.yaml").write_text(json.dumps(config, default=str))

    def path(self, stem):
        self._files += 1
        return self.folder / f"{self._files}-{stem}"

    def policy(self, policy):
        """A dict (`version` is added), YAML text, or the path or name of a policy."""
        if isinstance(policy, dict):
            policy = yaml.safe_dump({"version": 1, **policy})
        if "\n" not in str(policy):
            return str(policy)
        path = self.path("policy.yaml")
        path.write_text(policy)
        return str(path)

    def cli(self, *args, check=False, **options):
        options = {"text": True, "timeout": 110, "env": self.env, **options}
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        done = subprocess.run(
            [MIRAGED, *map(str, args)], capture_output=True, check=False, **options
        )
        assert "Traceback" not in str(done.stderr), done.stderr
        assert not (check and done.returncode), done.stderr
        return done

    def popen(self, *args, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {**pipes, "text": True, "env": self.env, **options}
        return subprocess.Popen([MIRAGED, *map(str, args)], **options)

    def run(self, command, *flags, policy=None, **options):
        """`command` is a shell script or an argv."""
        bundle = self.path("bundle")
        flags = (*flags, "--evidence", bundle, *self._policy_flags(policy))
        done = self.cli("run", *flags, "--", *_argv(command), **options)
        return Run(done.returncode, done.stdout, done.stderr, bundle)

    def create(self, name, *flags, policy=None):
        flags = (*flags, *self._policy_flags(policy))
        return self.cli("create", "--name", name, *flags, check=True).stdout.strip()

    def exec(self, name, command, *flags, **options):
        return self.cli("exec", *flags, name, "--", *_argv(command), **options)

    def kill(self, name):
        """Ends a lasting sandbox, and returns it as a Run."""
        return self.bundle(name, self.cli("kill", name, check=True).stderr)

    def bundle(self, name, stderr=""):
        bundle = self.path("bundle")
        self.cli("bundle", name, "-o", bundle, check=True)
        return Run(0, "", stderr, bundle)

    def events(self, name):
        lines = self.cli("events", "--sandbox", name, "--format", "json", check=True).stdout
        return list(map(json.loads, lines.split("\n")[:-1]))

    def ps(self):
        return {box["name"]: box for box in json.loads(self.cli("ps", "--json", check=True).stdout)}

    def verify(self, bundle, *flags):
        trust = self.path("trust")
        trust.write_text(self.cli("trust", check=True).stdout)
        return self.cli("verify", bundle, "--trust", trust, *flags)

    def start(self, *flags):
        """Starts `miraged daemon`. Without this, commands start a transient one."""
        with (self.state / "daemon.log").open("a") as log:
            self.daemon = self.popen("daemon", *flags, stdin=None, stdout=log, stderr=log)
        until(lambda: self.daemon.poll() is not None or self.daemon_pid() == self.daemon.pid)
        assert self.daemon.poll() is None, self.log
        return self

    def stop(self, how=signal.SIGTERM):
        self.daemon.send_signal(how)
        self.daemon.wait(60)
        self.daemon = None

    def child(self, module):
        """The pid of one of the daemon's processes, such as miraged.gate."""
        found = ["pgrep", "-P", str(self.daemon.pid), "-f", "--", f"-m {module} "]
        return int(subprocess.run(found, capture_output=True, check=True).stdout.split()[0])

    @property
    def log(self):
        path = self.state / "daemon.log"
        return path.read_text() if path.exists() else ""

    def clear(self):
        for saved in self.state.glob("sandboxes/*.json"):
            self.cli("kill", saved.stem)

    def close(self):
        self.clear()
        if self.daemon:
            self.stop()
        assert "Traceback" not in self.log, self.log

    def daemon_pid(self):
        if client := try_connect(self.state):
            client.channel.close()
        return client and client.hello.pid

    def _policy_flags(self, policy):
        return () if policy is None else ("--policy", self.policy(policy))


def _argv(command):
    return ["sh", "-c", command] if isinstance(command, str) else command
