"""Reads a hand-written YAML file into a msgspec struct, with errors that give the line.

The struct, not YAML's guesswork, decides what a value is: `no`, `1.10` and `22:22` stay text
where text is expected, and `010` is never eight.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import inspect as types

from miraged.errors import MiragedError, describe

MAX_BYTES = 4 << 20
MAX_DEPTH = 16
# These two are with aliases expanded.
MAX_VALUES = 200_000
MAX_CHARACTERS = 8 << 20

T = TypeVar("T")

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_WHOLE, _FRACTION = r"-?(0|[1-9][0-9]{0,29})", r"(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?"
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _LineError(Exception):
    def __init__(self, line: int, message: str) -> None:
        if len(message) > 600:  # It quotes a value, which may be most of the file.
            message = f"{message[:200]} ... {message[-300:]}"
        super().__init__(f"{line}: {message}")


class _Node(msgspec.Struct):
    line: int
    value: "str | list[_Node] | dict[str, _Node] | None"
    size: int = 1
    characters: int = 0


def load(path: str | Path, struct_type: type[T]) -> T:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise MiragedError(describe(error)) from None
    if len(data) > MAX_BYTES:
        raise MiragedError(f"{path}: the file is over the limit of {MAX_BYTES >> 20} MiB")
    try:
        result: T = _convert(_parse(data), types.type_info(struct_type), "the file")
    except _LineError as error:
        raise MiragedError(f"{path}:{error}") from None
    return result


def _parse(data: bytes) -> _Node:
    try:
        events = yaml.parse(data, _LOADER)
        documents = [
            _compose(next(events), events, {}, 0)
            for event in events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, data) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise _LineError(line, f"{error.reason}: save the file as UTF-8 text") from None
    first, *others = [node for node in documents if node.value is not None] or [_Node(1, None)]
    if others:
        raise _LineError(others[0].line, "a second document starts here: remove the --- above it")
    return first


def _syntax_error(error: yaml.MarkedYAMLError, data: bytes) -> _LineError:
    line = error.problem_mark.line if error.problem_mark else 0
    lines, message = data.decode(errors="replace").split("\n"), f"not valid YAML: {error.problem}"
    if "alias" in (error.context or ""):
        message = 'put a value that starts with * in quotes, as in "*.example.test"'
    elif "\t" in "".join(lines[line : line + 1]):
        message += "; use spaces, not tabs"
    elif blanks := [n for n, text in enumerate(lines[: line + 1]) if ":\xa0" in text]:
        line, message = blanks[-1], "a no-break space follows the colon; use a plain space"
    elif "cannot start any token" in message:
        message += f", in {''.join(lines[line : line + 1]).strip()[:40]!r}"
    elif error.context_mark and error.context_mark.line != line:
        message += f", {error.context} that starts on line {error.context_mark.line + 1}"
    return _LineError(line + 1, message)


def _compose(event: Any, events: Iterator[Any], anchors: dict[str, _Node], depth: int) -> _Node:
    node = _Node(event.start_mark.line + 1, None)
    if isinstance(event, yaml.AliasEvent):
        if event.anchor not in anchors:
            raise _LineError(node.line, f"no &{event.anchor} comes before this; if text, quote it")
        return msgspec.structs.replace(anchors[event.anchor])
    if event.tag:
        raise _LineError(node.line, "tags are not read: put a value that starts with ! in quotes")
    if isinstance(event, yaml.ScalarEvent):
        node.value = event.value if event.style or event.value not in _NULLS else None
        node.characters = len(event.value)
    elif depth == MAX_DEPTH:
        raise _LineError(node.line, f"values are nested more than {MAX_DEPTH} deep")
    else:
        children = []
        while not isinstance(inner := next(events), yaml.CollectionEndEvent):
            children.append(_compose(inner, events, anchors, depth + 1))
            node.size += children[-1].size
            node.characters += children[-1].characters
            _check_size(node, inner.start_mark.line + 1)
        node.value = _pair(children) if isinstance(event, yaml.MappingStartEvent) else children
    if event.anchor:
        anchors[event.anchor] = node
    return node


def _check_size(node: _Node, line: int) -> None:
    if node.size > MAX_VALUES:
        raise _LineError(line, f"there are over {MAX_VALUES} values")
    if node.characters > MAX_CHARACTERS:
        raise _LineError(line, f"aliases expand the file to over {MAX_CHARACTERS >> 20} MiB")


def _pair(children: list[_Node]) -> dict[str, _Node]:
    """Each value takes the line of its key."""
    pairs: dict[str, _Node] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key.value, str):
            raise _LineError(key.line, "a key must be a word")
        if first := pairs.get(key.value):
            raise _LineError(key.line, f"{key.value!r} is repeated: it is on line {first.line} too")
        pairs[key.value] = msgspec.structs.replace(value, line=key.line)
    return pairs


def _convert(node: _Node, kind: types.Type, name: str) -> Any:
    value = node.value
    match kind:
        case types.UnionType():
            return _convert(node, _member(value, kind), name)
        case types.NoneType() if value is None:
            return None
        case types.ListType():
            items = [] if value is None else value if isinstance(value, list) else [node]
            if len(items) < (kind.min_length or 0):
                raise _LineError(node.line, f"{name} needs at least {kind.min_length} value")
            return [_convert(item, kind.item_type, f"an item of {name}") for item in items]
        case types.DictType() | types.StructType():
            if isinstance(value, str | list):
                raise _LineError(node.line, f"{name} must hold `key: value` pairs")
            if isinstance(kind, types.StructType):
                return _struct(node, value or {}, kind, name)
            return {k: _convert(v, kind.value_type, k) for k, v in (value or {}).items()}
    if not isinstance(value, str):
        raise _LineError(node.line, f"{name} needs {'a' if value is None else 'a single'} value")
    try:
        return _scalar(value.strip(), kind)
    except ValueError as error:
        raise _LineError(node.line, f"{name}: {error}") from None


def _member(value: object, union: types.UnionType) -> types.Type:
    """A list that is written and left empty stays a list: it must not read as the default."""

    def fit(member: types.Type) -> int:
        if isinstance(member, types.ListType):
            return 3 if value is None or isinstance(value, list) else 1
        if isinstance(member, types.NoneType):
            return 2 if value is None else -1
        is_mapping = isinstance(member, types.DictType | types.StructType)
        return 2 if value is not None and is_mapping == isinstance(value, dict) else 0

    return max(union.types, key=fit)


def _scalar(text: str, kind: types.Type) -> Any:
    match kind:
        case types.Metadata():
            parse = (kind.extra or {}).get("parse", str)
            return _scalar(str(parse(text)), kind.type)
        case types.StrType():
            return text
        case types.LiteralType():
            choices = {str(choice): choice for choice in kind.values}
            if text not in choices:
                raise ValueError(f"{text!r} is unknown{_suggest(text, filter(None, choices))}")
            return choices[text]
        case types.BoolType():
            if text.lower() not in _BOOLEANS:
                raise ValueError(f"{text!r} is neither true nor false")
            return _BOOLEANS[text.lower()]
        case types.IntType() | types.FloatType():
            return _number(text, kind)
    raise TypeError(f"yamlfile cannot read {kind}")


def _number(text: str, kind: types.IntType | types.FloatType) -> float:
    whole = isinstance(kind, types.IntType)
    if not re.fullmatch(_WHOLE if whole else _WHOLE + _FRACTION, text):
        raise ValueError(f"{text!r} is not a plain {'whole ' * whole}number")
    number = int(text) if whole else float(text)
    if kind.gt is not None and number <= kind.gt:
        raise ValueError(f"it must be more than {kind.gt}")
    if kind.ge is not None and number < kind.ge:
        raise ValueError(f"it must be at least {kind.ge}")
    if kind.le is not None and number > kind.le:
        raise ValueError(f"it must be at most {kind.le}")
    return number


def _suggest(word: str, choices: Iterable[str]) -> str:
    from difflib import get_close_matches

    names = list(choices)
    nearest = get_close_matches(word[:100].lower(), names, 1, cutoff=0)
    if len(names) < 2:
        return f"; the only choice is {names[0]}"
    return f"; the nearest is {nearest[0]!r}, of {', '.join(names)}"


def _struct(node: _Node, pairs: dict[str, _Node], kind: types.StructType, name: str) -> Any:
    fields = {field.encode_name: field for field in kind.fields}
    values = {}
    for key, child in pairs.items():
        if key not in fields:
            raise _LineError(child.line, f"the key {key!r} is unknown{_suggest(key, fields)}")
        values[fields[key].name] = _convert(child, fields[key].type, f"`{key}`")
    for key, field in fields.items():
        if field.required and key not in pairs:
            only = list(getattr(field.type, "values", ()))
            line = f"{key}: {only[0]}" if len(only) == 1 else key
            raise _LineError(node.line, f"{name} lacks `{line}`")
    try:
        return kind.cls(**values)
    except ValueError as error:
        where = getattr(error, "where", ())
        key = next((f"`{step}`: " for step in reversed(where) if isinstance(step, str)), "")
        raise _LineError(_follow(node, where).line, f"{key}{error}") from None


def _follow(node: _Node, where: tuple[str | int, ...]) -> _Node:
    for step in where:
        if isinstance(node.value, dict) and isinstance(step, str):
            node = node.value.get(step, node)
        elif isinstance(node.value, list) and isinstance(step, int):
            node = node.value[step]
    return node
