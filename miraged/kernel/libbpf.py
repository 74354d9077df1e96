"""The few calls of libbpf that miraged needs: maps, programs, the ring buffer and BTF."""

import contextlib
import ctypes
import errno
import functools
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from miraged.errors import MiragedError
from miraged.kernel import cache

BTF = "/sys/kernel/btf/vmlinux"

_ALLOW_MULTI, _REPLACE = 2, 4
_MAX_ATTACHED = 64
_BTF_KIND_STRUCT = 4
_LOG_SIZE = 1 << 20

_Sample = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_char), ctypes.c_size_t
)


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libbpf.so.1", use_errno=True)
    except OSError:
        raise MiragedError("libbpf is missing: apt-get install libbpf1") from None
    for name in ("ring_buffer__new", "btf__parse_raw", "btf__type_by_id"):
        getattr(library, name).restype = ctypes.c_void_p
    library.btf__name_by_offset.restype = ctypes.c_char_p
    library.libbpf_set_print(None)
    return library


def call(name: str, *args: Any) -> int:
    result: int = getattr(_library(), name)(*args)
    if result < 0:
        raise OSError(-result, os.strerror(-result), name)
    return result


def _info(fd: int, size: int) -> bytes:
    info = ctypes.create_string_buffer(size)
    call("bpf_obj_get_info_by_fd", fd, info, ctypes.byref(ctypes.c_uint32(size)))
    return info.raw


class MapShape(NamedTuple):
    name: str
    kind: int
    key_size: int
    value_size: int
    capacity: int
    flags: int


class Map:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.id: int
        self.key_size: int
        self.value_size: int
        self.capacity: int
        info = struct.unpack("5I", _info(fd, 20))
        _, self.id, self.key_size, self.value_size, self.capacity = info

    @classmethod
    def create(cls, shape: MapShape) -> "Map":
        sizes = shape.key_size, shape.value_size, shape.capacity
        options = struct.pack("N20xI", 32, shape.flags)
        return cls(call("bpf_map_create", shape.kind, shape.name.encode(), *sizes, options))

    @classmethod
    def by_id(cls, map_id: int) -> "Map":
        return cls(call("bpf_map_get_fd_by_id", map_id))

    def __setitem__(self, key: bytes, value: bytes) -> None:
        if (len(key), len(value)) != (self.key_size, self.value_size):
            raise MiragedError("bpf/types.h and kernel/layout.py disagree about a map")
        call("bpf_map_update_elem", self.fd, key, value, ctypes.c_uint64(0))

    def __getitem__(self, key: bytes) -> bytes:
        value = ctypes.create_string_buffer(self.value_size)
        call("bpf_map_lookup_elem", self.fd, key, value)
        return value.raw

    def __iter__(self) -> Iterator[bytes]:
        key, following = None, ctypes.create_string_buffer(self.key_size)
        for _ in range(self.capacity):  # The walk starts again if its key is deleted under it.
            try:
                call("bpf_map_get_next_key", self.fd, key, following)
            except FileNotFoundError:
                return
            yield (key := following.raw)

    def discard(self, key: bytes) -> None:
        try:
            call("bpf_map_delete_elem", self.fd, key)
        except OSError as error:
            if error.errno != errno.ENOENT:
                raise


class Ring:
    def __init__(self, fd: int, consume: Callable[[bytes], None]) -> None:
        def sample(_: int, data: Any, size: int) -> int:
            consume(data[:size])
            return 0

        self._sample = _Sample(sample)
        self._ring = ctypes.c_void_p(_library().ring_buffer__new(fd, self._sample, None, None))
        if not self._ring:
            raise OSError(ctypes.get_errno(), "cannot map the BPF ring buffer")

    def drain(self) -> None:
        call("ring_buffer__consume", self._ring)

    def close(self) -> None:
        _library().ring_buffer__free(self._ring)


def load_program(name: str, code: bytes, kind: int, attach_type: int) -> int:
    log = ctypes.create_string_buffer(_LOG_SIZE)  # Filled only if the verifier refuses.
    options = struct.pack("N4xI76xIP", 104, attach_type, _LOG_SIZE, ctypes.addressof(log))
    count = ctypes.c_size_t(len(code) // 8)
    try:
        return call("bpf_prog_load", kind, name.encode(), b"GPL", code, count, options)
    except OSError as error:
        said = log.value.decode(errors="replace").splitlines()[-3:-1]
        raise MiragedError(
            f"cannot load the BPF program {name}: {'; '.join([error.strerror or '', *said])}"
        ) from None


def _query(cgroup: int, attach_type: int) -> tuple[list[int], int]:
    ids, count = (ctypes.c_uint32 * _MAX_ATTACHED)(), ctypes.c_uint32(_MAX_ATTACHED)
    flags = ctypes.c_uint32()
    call("bpf_prog_query", cgroup, attach_type, 0, ctypes.byref(flags), ids, ctypes.byref(count))
    return list(ids[: count.value]), flags.value


def attached(cgroup: int, attach_type: int) -> list[int]:
    """The ids of the programs on this very cgroup."""
    return _query(cgroup, attach_type)[0]


def runs_alone(cgroup: int, attach_type: int) -> bool:
    """Whether it has a program that another, here or below, would stop from running."""
    ids, flags = _query(cgroup, attach_type)
    return bool(ids) and not flags & _ALLOW_MULTI


def program_id(program: int) -> int:
    return int(struct.unpack("2I", _info(program, 8))[1])


@contextlib.contextmanager
def _program(number: int) -> Iterator[int]:
    fd = call("bpf_prog_get_fd_by_id", number)
    try:
        yield fd
    finally:
        os.close(fd)


def program_name(number: int) -> str:
    with _program(number) as program:
        return _info(program, 80)[64:].rstrip(b"\0").decode()


def detach(number: int, cgroup: int, attach_type: int) -> None:
    with _program(number) as program:
        call("bpf_prog_detach2", program, cgroup, attach_type)


def attach(program: int, cgroup: int, attach_type: int, replacing: int | None = None) -> None:
    """With no link, so the program stays when its loader dies. A replacement is atomic."""
    if replacing is None:
        call("bpf_prog_attach", program, cgroup, attach_type, _ALLOW_MULTI)
        return
    with _program(replacing) as old:
        options = struct.pack("NIi", 16, _ALLOW_MULTI | _REPLACE, old)
        call("bpf_prog_attach_opts", program, cgroup, attach_type, options)


def trace(program: int, tracepoint: bytes) -> int:
    """A link, which keeps the program on the raw tracepoint while it is open or pinned."""
    return call("bpf_raw_tracepoint_open", tracepoint, program)


def kernel_offsets(fields: Sequence[tuple[str, str]]) -> list[int] | None:
    """The byte offset of each (struct, member) in the running kernel; None if it has no BTF."""
    try:
        found = cache.remember(fields, list[int], lambda: (_offsets(fields), [BTF, __file__]))
    except OSError:  # It may pass, so it is not remembered.
        return None
    return found or None


def _offsets(fields: Sequence[tuple[str, str]]) -> list[int]:
    library = _library()
    btf = ctypes.c_void_p(library.btf__parse_raw(BTF.encode()))
    if not btf:
        raise OSError(ctypes.get_errno(), "cannot be parsed", BTF)

    def find(type_id: int, wanted: bytes) -> int | None:
        address = library.btf__type_by_id(btf, type_id)
        _, count, _, _ = struct.unpack("IHHI", ctypes.string_at(address, 12))
        members = ctypes.string_at(address + 12, 12 * count)
        for name, member_type, bits in struct.iter_unpack("3I", members):
            offset = int(bits & 0xFFFFFF) // 8
            if library.btf__name_by_offset(btf, name) == wanted:
                return offset
            if not name and (inner := find(member_type, wanted)) is not None:
                return offset + inner
        return None

    try:
        found = [
            find(call("btf__find_by_name_kind", btf, name.encode(), _BTF_KIND_STRUCT), m.encode())
            for name, m in fields
        ]
    finally:
        library.btf__free(btf)
    return [] if None in found else [offset or 0 for offset in found]
