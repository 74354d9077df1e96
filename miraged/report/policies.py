"""The policies that a run was under, one after another."""

import json
from collections import deque
from contextlib import suppress

from miraged.evidence.records import Reload

MAX_SHOWN = 10


class Policies:
    def __init__(self) -> None:
        self.later: deque[Reload] = deque(maxlen=MAX_SHOWN)
        self.audited = False  # At any time.
        self.only_records = False  # Critical alerts, under the one now in force.

    def enter(self, policy: str | bytes, mode: str) -> None:
        self.audited |= mode == "audit"
        self.only_records = False
        with suppress(ValueError, RecursionError):  # Nothing vouches for it yet.
            match json.loads(policy):
                case {"respond": {"critical": "record"}}:
                    self.only_records = True

    def reload(self, record: Reload) -> None:
        self.enter(record.policy, record.mode)
        self.later.append(record)


def lines(policy: str | bytes) -> list[str]:
    return json.dumps(json.loads(policy), indent=2, ensure_ascii=False).split("\n")
