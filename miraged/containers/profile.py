"""Narrows an OCI seccomp profile by miraged's own rules. It allows nothing new."""

import errno
import operator
import os
from collections.abc import Callable, Iterator
from socket import AF_INET, SOCK_CLOEXEC, SOCK_NONBLOCK
from typing import Any

from miraged.kernel.linux import CLONE_NEWUSER
from miraged.kernel.seccomp import FAMILIES, FORBIDDEN

Json = dict[str, Any]

# clone3's flags and socketcall's family are behind pointers. libc falls back from clone3 on ENOSYS.
_CLOSED = dict.fromkeys([*FORBIDDEN.split(), "socketcall"], errno.EPERM) | {"clone3": errno.ENOSYS}
_SOCKETS, _CLONES = ["socket", "socketpair"], ["clone", "unshare"]
# The kernel makes a packet socket of AF_INET with this type. The other types are 1 to 6.
_SOCK_PACKET, _TYPE_BITS = 10, 0xF
_TYPES = [
    kind | a | b for kind in range(1, 7) for a in (0, SOCK_CLOEXEC) for b in (0, SOCK_NONBLOCK)
]
_EQUAL, _MASKED = "SCMP_CMP_EQ", "SCMP_CMP_MASKED_EQ"
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    f"SCMP_CMP_{name.upper()}": getattr(operator, name)
    for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


def narrowed(profile: Json | None) -> Json:
    profile = profile or {"defaultAction": "SCMP_ACT_ALLOW"}
    entries = [_refusal([name], code) for name, code in _CLOSED.items()]
    for entry in _single(profile.get("syscalls") or []):
        [name] = entry["names"]
        if name in _SOCKETS + _CLONES and _passes(entry["action"]):
            entries += _restricted(entry)
        elif name not in _CLOSED:
            entries.append(entry)
    if _passes(profile["defaultAction"]):
        others = [
            _test(_EQUAL, family) for family in range(max(FAMILIES)) if family not in FAMILIES
        ]
        for test in (*others, _test("SCMP_CMP_GT", max(FAMILIES))):
            entries.append(_refusal(_SOCKETS, errno.EPERM, test))
        packets = _test(_EQUAL, AF_INET), _test(_MASKED, _TYPE_BITS, _SOCK_PACKET, index=1)
        entries.append(_refusal(_SOCKETS, errno.EPERM, *packets))
        entries.append(_refusal(_CLONES, errno.EPERM, _test(_MASKED, CLONE_NEWUSER, CLONE_NEWUSER)))
    # The machine's own works unlisted, but runc 1.1 then gives no ENOSYS for newer calls.
    own = {f"SCMP_ARCH_{os.uname().machine.upper()}"} & {*(profile.get("architectures") or ())}
    return {**profile, "architectures": list(own), "syscalls": entries}


def _passes(action: str) -> bool:
    return not action.startswith(("SCMP_ACT_ERRNO", "SCMP_ACT_KILL", "SCMP_ACT_TRAP"))


def _test(op: str, value: int, second: int = 0, index: int = 0) -> Json:
    return {"index": index, "op": op, "value": value, "valueTwo": second}


def _refusal(names: list[str], code: int, *tests: Json) -> Json:
    return {"names": names, "action": "SCMP_ACT_ERRNO", "errnoRet": code, "args": list(tests)}


def _single(entries: list[Json]) -> Iterator[Json]:
    """One call each. When two tests are of one argument, runc takes each test as a rule."""
    for entry in entries:
        tests = entry.get("args") or []
        repeats = len({test["index"] for test in tests}) < len(tests)
        for name in entry["names"]:
            for args in [[test] for test in tests] if repeats else [tests]:
                yield {**entry, "names": [name], "args": args}


def _holds(test: Json, value: int) -> bool:
    if test["op"] == _MASKED:
        return bool(value & test["value"] == test.get("valueTwo", 0))
    return _COMPARISONS[test["op"]](value, test["value"])


def _restricted(entry: Json) -> Iterator[Json]:
    """The part of an allowing entry that miraged allows too."""
    tests = {test["index"]: test for test in entry["args"]}
    first, second = (tests.get(index, _test(_MASKED, 0, index=index)) for index in (0, 1))
    if entry["names"][0] in _SOCKETS:
        changes = [{0: _test(_EQUAL, f)} for f in sorted(FAMILIES - {AF_INET}) if _holds(first, f)]
        changes += [
            {0: _test(_EQUAL, AF_INET), 1: _test(_EQUAL, kind, index=1)}
            for kind in _TYPES
            if _holds(first, AF_INET) and _holds(second, kind)
        ]
    elif first["op"] == _MASKED and not first.get("valueTwo", 0) & CLONE_NEWUSER:
        changes = [{0: {**first, "value": first["value"] | CLONE_NEWUSER}}]
    else:
        changes = [{}] * (first["op"] == _EQUAL and not first["value"] & CLONE_NEWUSER)
    return ({**entry, "args": list((tests | change).values())} for change in changes)
