import os
import resource

import pytest

from miraged import paths
from miraged.errors import MiragedError
from miraged.kernel import bytecode, cache, libbpf, linux

FILTER = {"verdict": (3, 0)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "CACHE_DIR", tmp_path / "cache")
    return paths.CACHE_DIR


def remember(value, key="key", used=()):
    return cache.remember(key, int, lambda: (value, map(str, used)))


def test_a_result_is_kept_for_its_key_and_this_boot(monkeypatch):
    assert [remember(1), remember(2), remember(3, "other")] == [1, 1, 3]
    monkeypatch.setattr(linux, "boot_id", lambda: "another")
    assert remember(4) == 4


def test_a_result_goes_stale_with_a_file_that_it_used(tmp_path):
    (tool := tmp_path / "tool").write_text("1")
    assert [remember(1, used=[tool]), remember(2, used=[tool])] == [1, 1]
    tool.write_text("22")
    assert remember(3, used=[tool]) == 3
    tool.unlink()
    assert remember(4) == 4


def test_an_entry_with_any_byte_changed_or_cut_off_is_made_again(folder):
    remember(1)
    [entry] = folder.iterdir()
    good = entry.read_bytes()
    for at in range(len(good)):
        for bad in (good[:at], good[:at] + bytes([good[at] ^ 2]) + good[at + 1 :]):
            entry.write_bytes(bad)
            assert [remember(2), remember(4)] == [2, 2]


def test_an_entry_does_not_serve_another_key(folder):
    remember(1)
    [first] = folder.iterdir()
    remember(2, "other")
    [second] = set(folder.iterdir()) - {first}
    first.replace(second)
    assert remember(3, "other") == 3


def test_a_failure_to_read_the_kernels_types_is_not_kept():
    fields, limits = [("task_struct", "pid")], resource.getrlimit(resource.RLIMIT_NOFILE)
    assert libbpf.kernel_offsets([("task_struct", "tgid")])
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        assert libbpf.kernel_offsets(fields) is None
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert libbpf.kernel_offsets(fields)


def behind_a_link(folder):
    folder.symlink_to(folder.rename(folder.with_name("elsewhere")))


@pytest.mark.parametrize(
    "spoil", [lambda at: at.chmod(0o770), lambda at: os.chown(at, 1, 1), behind_a_link]
)
def test_a_folder_that_is_not_roots_alone_is_not_used(folder, spoil):
    assert [remember(1), remember(2)] == [1, 1]
    spoil(folder)
    assert [remember(3), remember(4)] == [3, 4]


def test_only_changed_source_needs_the_compiler_again(monkeypatch):
    source = (
        "BPF_ARRAY(kept, u64, 7);\nint verdict(void *c) { int k = 0; return !kept.lookup(&k); }"
    )
    first = bytecode.load(source, FILTER, {})
    monkeypatch.setattr(bytecode, "SYSTEM_PYTHON", "/bin/false")
    second = bytecode.load(source, FILTER, {})
    assert second.maps["kept"].capacity == 7
    assert second.maps["kept"].id != first.maps["kept"].id
    with pytest.raises(MiragedError, match="cannot compile"):
        bytecode.load(f"{source}\n", FILTER, {})


def test_a_program_that_the_verifier_refuses_is_explained_and_leaves_no_map():
    source = "BPF_ARRAY(a, u8, 1);\nint verdict(struct __sk_buff *s) { return *(u8*)(u64)s->data; }"
    before = len(os.listdir("/proc/self/fd"))
    with pytest.raises(MiragedError, match=r"verdict: Permission denied; .*R\d"):
        bytecode.load(source, FILTER, {})
    assert len(os.listdir("/proc/self/fd")) == before
