"""Reads lines of evidence: tolerant of what later versions add, strict about what is ambiguous."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from miraged.evidence.note import EvidenceError
from miraged.evidence.records import AnyRecord, Record

T = TypeVar("T")

_BAD_JSON = (ValueError, RecursionError)  # msgspec's errors, and Unicode's, are ValueErrors.
_decode_records: Callable[[bytes], list[Any]] = msgspec.json.Decoder(AnyRecord).decode_lines
_encoder = msgspec.json.Encoder()


class Unknown(Record, tag="unknown", kw_only=True):
    """A record of a type, or with a value, that this version does not know."""

    kind: str
    fields: dict[str, Any]


class _Stamp(msgspec.Struct):
    type: str
    seq: int
    time: str


def kind_of(record: Record) -> str:
    return record.kind if isinstance(record, Unknown) else str(record.__struct_config__.tag)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated, so that readers could disagree")
    return fields


def decode(line: bytes, kind: type[T], what: str) -> T:
    try:
        value = msgspec.json.decode(line, type=kind)
        if _encoder.encode(value) != line:
            json.loads(line, object_pairs_hook=_unique)
    except _BAD_JSON as error:
        raise EvidenceError(f"{what} is malformed: {str(error)[:200]}") from None
    return value


def _record(line: bytes) -> Record:
    stamp = decode(line, _Stamp, "a record")
    try:
        record: Record = _decode_records(line)[0]
    except _BAD_JSON:
        return Unknown(seq=stamp.seq, time=stamp.time, kind=stamp.type, fields=json.loads(line))
    return record


def decode_records(block: bytes) -> list[Record]:
    """Takes whole lines. What encodes back to the same bytes needs no closer look."""
    try:
        records: list[Record] = _decode_records(block)
        if _encoder.encode_lines(records) == block:
            return records
    except _BAD_JSON:
        pass
    return list(map(_record, block.split(b"\n")[:-1]))
