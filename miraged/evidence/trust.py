"""The trust file (c2sp.org/tlog-policy): whose word a reviewer takes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from miraged.errors import MiragedError
from miraged.evidence.note import EvidenceError
from miraged.evidence.signatures import LOG, WITNESS, Key

MAX_TRUST_FILE = 1 << 20
TOLERANCE = 300
_FORMS = "`log KEY`, `witness NAME KEY [URL]`, `group NAME all|any|K MEMBER...` or `quorum NAME`"


@dataclass
class Trust:
    logs: list[Key] = field(default_factory=list)
    witnesses: dict[str, Key] = field(default_factory=dict)
    groups: dict[str, tuple[int, list[str]]] = field(default_factory=dict)
    quorum: str = ""
    tolerance: float = TOLERANCE  # Seconds between a record's time and its quorum's, either way.
    _taken: set[bytes | str] = field(default_factory=set, compare=False)  # Keys and group members.

    @classmethod
    def load(cls, path: Path) -> "Trust":
        with path.open("rb") as file:
            raw = file.read(MAX_TRUST_FILE + 1)
        if len(raw) > MAX_TRUST_FILE:
            raise MiragedError(f"{path}: a trust file is at most {MAX_TRUST_FILE} bytes")
        try:
            return cls.parse(raw.decode("utf-8-sig"), str(path))
        except UnicodeDecodeError:
            raise MiragedError(f"{path}: not UTF-8 text; save it as UTF-8") from None

    @classmethod
    def parse(cls, text: str, source: str = "the trust file") -> "Trust":
        trust = cls()
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
            words = re.findall(r"[^ \t]+", line)
            try:
                if words and not words[0].startswith("#"):
                    trust._read(words)
            except EvidenceError as error:
                raise MiragedError(f"{source}, line {number}: {error}") from None
        if not trust.logs:
            raise MiragedError(f"{source} has no `log` line; `miraged trust` prints the host's")
        if not trust.quorum:
            raise MiragedError(f"{source} needs a `quorum NAME` or `quorum none` line")
        return trust

    @classmethod
    def by_origin(cls, path: Path) -> dict[str, "Trust"]:
        """From one file, or a folder of them, what is trusted for each host."""
        hosts: dict[str, Trust] = {}
        for file in sorted(path.glob("[!.]*")) if path.is_dir() else [path]:
            trust = cls.load(file)
            for key in trust.logs:
                host = hosts.setdefault(key.name, replace(trust, logs=[]))
                if replace(host, logs=trust.logs) != trust:
                    raise MiragedError(f"{file}: another file gives {key.name} other witnesses")
                host.logs.append(key)
        for host in hosts.values():
            host.logs = list(dict.fromkeys(host.logs))
        return hosts

    def quorum_time(self, cosigned: Mapping[Key, int]) -> int | None:
        """The time by which enough of these witnesses had signed, if enough did."""
        times = {name: cosigned[key] for name, key in self.witnesses.items() if key in cosigned}
        for name, (needed, members) in self.groups.items():
            met = sorted(times[member] for member in members if member in times)
            if len(met) >= needed:
                times[name] = met[needed - 1]
        return times.get(self.quorum)

    def _read(self, words: list[str]) -> None:
        match words:
            case ["log", key] | ["log", key, _]:
                self.logs.append(self._new_key(key, LOG))
            case ["witness", name, key] | ["witness", name, key, _]:
                self.witnesses[self._new_name(name)] = self._new_key(key, WITNESS)
            case ["group", name, count, *members] if members:
                counts = {str(k): k for k in range(1, len(members) + 1)}
                if not (needed := {"any": 1, "all": len(members), **counts}.get(count)):
                    raise EvidenceError(f"a group needs all, any, or 1 to {len(members)} members")
                for member in map(self._defined, members):
                    self._take(member, "a name may be a member of one group, once")
                self.groups[self._new_name(name)] = (needed, members)
            case ["quorum", name]:
                if self.quorum:
                    raise EvidenceError("a second `quorum` line; keep only one")
                self.quorum = name if name == "none" else self._defined(name)
            case _:
                raise EvidenceError(f"expected {_FORMS}")

    def _new_key(self, text: str, kind: int) -> Key:
        key = Key.parse(text, kind)
        self._take(key.public, f"the key of {key.name} is already listed")
        return key

    def _take(self, item: bytes | str, complaint: str) -> None:
        if item in self._taken:
            raise EvidenceError(complaint)
        self._taken.add(item)

    def _new_name(self, name: str) -> str:
        if name == "none" or name in self.witnesses or name in self.groups:
            raise EvidenceError(f"the name {name!r} is taken")
        return name

    def _defined(self, name: str) -> str:
        if name not in self.witnesses and name not in self.groups:
            raise EvidenceError(f"no earlier line defines {name!r}")
        return name
