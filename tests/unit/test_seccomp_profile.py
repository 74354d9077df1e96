"""miraged's rules, merged into an engine's seccomp profile."""

import itertools
import operator
import socket

import pytest

from miraged.containers.profile import narrowed
from miraged.kernel.linux import CLONE_NEWNET, CLONE_NEWUSER

ALLOW, REFUSE = "SCMP_ACT_ALLOW", "SCMP_ACT_ERRNO"
SOCK_PACKET = 10


def entry(names, *tests, action=ALLOW):
    args = [dict(zip(("index", "op", "value", "valueTwo"), test, strict=False)) for test in tests]
    return {"names": names.split(), "action": action, "args": args}


def allows(profile, name, *values):
    def holds(test):
        value, op = values[test["index"]], test["op"].removeprefix("SCMP_CMP_").lower()
        if op == "masked_eq":
            return value & test["value"] == test.get("valueTwo", 0)
        return getattr(operator, op)(value, test["value"])

    def matches(tests):
        repeats = len({test["index"] for test in tests}) < len(tests)
        return (any if repeats else all)(map(holds, tests))

    entries = (e for e in profile.get("syscalls", ()) if name in e["names"] and matches(e["args"]))
    actions = {e["action"] for e in entries} or {profile["defaultAction"]}
    return actions == {ALLOW}


def ours(name, first, second):
    if name == "socket":
        if first == socket.AF_INET and second & 0xF == SOCK_PACKET:
            return False
        return first in (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
    return not first & CLONE_NEWUSER if name == "clone" else name == "read"


@pytest.mark.parametrize(
    ("default", "entries"),
    [
        (ALLOW, []),
        (ALLOW, [entry("socket bpf"), entry("read", action=REFUSE)]),
        (ALLOW, [entry("socket clone", action="SCMP_ACT_NOTIFY")]),
        (REFUSE, [entry("socket", (1, "SCMP_CMP_NE", socket.SOCK_RAW))]),
        (REFUSE, [entry("read socket clone bpf clone3 io_uring_setup")]),
        (REFUSE, [entry("socket", (0, "SCMP_CMP_NE", 16)), entry("socket", (2, "SCMP_CMP_NE", 9))]),
        (REFUSE, [entry("socket", (2, "SCMP_CMP_EQ", 0), (2, "SCMP_CMP_EQ", 6))]),
        (REFUSE, [entry("clone", (0, "SCMP_CMP_MASKED_EQ", CLONE_NEWNET, 0))]),
    ],
)
def test_a_call_is_allowed_only_if_both_allow_it(default, entries):
    theirs = {"defaultAction": default, "syscalls": entries}
    merged = narrowed(theirs)
    names = ["read", "socket", "clone", "bpf", "clone3", "io_uring_setup"]
    firsts = [*range(46), CLONE_NEWUSER, CLONE_NEWNET, 1 << 32 | 17]
    seconds = [kind | flag for kind in (1, 3, SOCK_PACKET) for flag in (0, socket.SOCK_CLOEXEC)]
    for name, *values in itertools.product(names, firsts, seconds, (0, 9)):
        expected = allows(theirs, name, *values) and ours(name, *values[:2])
        assert allows(merged, name, *values) == expected, (name, values)
