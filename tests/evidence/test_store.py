import errno
import json
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from miraged.errors import MiragedError
from miraged.evidence import bundle, ledger, merkle, state
from miraged.evidence.keyring import Keyring
from miraged.evidence.note import checkpoint_in
from miraged.evidence.store import Store
from miraged.evidence.verify import verified_records, verify
from tests.support.evidence import POLICY, Host, denial, end, start


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "-l", disk], check=True)


def fill(disk, spare=0):
    with suppress(OSError):
        (disk / "filler").write_bytes(bytes(2 << 20))
    os.truncate(disk / "filler", (disk / "filler").stat().st_size - spare)


def test_an_idle_checkpoint_writes_nothing_until_a_heartbeat_is_due(host, monkeypatch):
    host.log(host.begin())
    signed = host.store.ledger.note
    host.store.checkpoint()
    assert host.store.ledger.note == signed
    monkeypatch.setattr("miraged.evidence.store.HEARTBEAT_SECONDS", 0)
    host.store.checkpoint()
    assert checkpoint_in(host.store.ledger.note).size == 3


def test_a_log_is_synced_before_its_entry_and_a_checkpoint_before_it_is_handed_out(
    host, monkeypatch
):
    """What a power cut would test, and SIGKILL cannot."""
    unsynced, real_write, real_sync = set(), os.pwrite, os.fsync

    def name(fd):
        return os.path.basename(os.readlink(f"/proc/self/fd/{fd}"))

    def write(fd, data, offset):
        assert name(fd) != "journal.jsonl" or "events.jsonl" not in unsynced
        unsynced.add(name(fd))
        return real_write(fd, data, offset)

    def sync(fd):
        if name(fd) == "journal.jsonl":
            handed_out.append(host.store.ledger.note)
        unsynced.discard(name(fd))
        real_sync(fd)

    for function, spy in {"pwrite": write, "fsync": sync, "fdatasync": sync}.items():
        monkeypatch.setattr(os, function, spy)
    handed_out = []
    host.log(run := host.begin(), denial())
    host.finish(run)
    assert unsynced == {"tree"}
    assert handed_out[0] == ""
    assert len({*handed_out, host.store.ledger.note}) == 4


def test_a_restart_continues_the_log_and_keeps_whole_records(host):
    host.log(run := host.begin(), denial(1))
    run.append([denial(2)])
    run.flush()
    for path in (f"runs/{run.id}/events.jsonl", state.JOURNAL):
        with (host.state_dir / path).open("ab") as file:
            file.write(b'{"type":"he')
    host.restart()
    assert host.store.unfinished() == [run.id]
    host.finish(run := host.store.resume(run.id))
    records = list(verified_records(host.export(run), host.trust))
    assert [record.url[-1] for record in records[1:-1]] == ["1", "2"]
    assert host.store.unfinished() == []


def test_an_end_that_missed_the_ledger_is_entered_at_the_restart(host):
    run = host.begin()
    run.append([end(exit_code=7)])
    run.flush()
    host.restart()
    result = verify(host.export(run), host.trust)
    assert (result.exit_code, result.runs[0].end.exit_code) == (0, 7)


def test_a_log_that_was_edited_is_not_signed_again(host):
    host.log(run := host.begin(), denial(1))
    path = host.state_dir / "runs" / run.id / "events.jsonl"
    path.write_bytes(path.read_bytes().replace(b"/1", b"/2"))
    host.restart()
    with pytest.raises(MiragedError, match="no longer matches"):
        host.store.resume(run.id)


@pytest.mark.parametrize("damage", [(b'"agent"', b'"agenT"'), (b'{"type"', b'\0"type"')])
def test_a_damaged_journal_is_refused_and_left_as_it_is(host, damage):
    host.bundle(denial())
    path = host.state_dir / state.JOURNAL
    path.write_bytes(damaged := path.read_bytes().replace(*damage, 1))
    with pytest.raises(MiragedError, match=r"journal\.jsonl"):
        host.restart()
    assert path.read_bytes() == damaged


def test_opening_and_exporting_read_only_the_recent_ledger(host, monkeypatch):
    monkeypatch.setattr(ledger, "SNAPSHOT_EVERY", 4)
    lasting = host.begin("lasting")
    for _ in range(5):
        host.bundle(denial())
    with (host.state_dir / state.JOURNAL).open("r+b") as file:
        file.seek(len(state.JOURNAL_HEADER))
        file.write(bytes(1000))
    host.restart()
    assert host.store.unfinished() == [lasting.id]
    assert verify(host.bundle(), host.trust).exit_code == 0


@pytest.mark.parametrize("cache", ["tree", "snapshot.json"])
def test_proofs_reach_back_to_any_checkpoint_after_a_cache_is_lost(host, monkeypatch, cache):
    monkeypatch.setattr(ledger, "SNAPSHOT_EVERY", 4)
    run, heads = host.begin(), []
    for _ in range(13):
        host.log(run, denial())
        heads.append(checkpoint_in(host.store.ledger.note))
    (host.state_dir / "ledger" / cache).unlink()
    host.restart()
    for old in heads:
        proof = host.store.ledger.consistency_proof(old.size, heads[-1].size)
        assert merkle.consistent(old.size, old.root, heads[-1].size, heads[-1].root, proof)


def test_a_full_disk_loses_no_record(small_disk, tmp_path):
    host = Host(small_disk)
    host.folder = tmp_path
    run = host.begin()
    fill(small_disk, spare=4096)
    run.append([denial(number) for number in range(997)])
    for attempt in (run.flush, host.store.checkpoint, lambda: host.store.finish(run, end())):
        with pytest.raises(OSError, match="No space") as caught:
            attempt()
        assert caught.value.errno == errno.ENOSPC
    assert verify(host.export(run), host.trust).exit_code == 3
    (small_disk / "filler").unlink()
    host.store.checkpoint()
    result = verify(host.export(run), host.trust)
    assert (result.exit_code, result.runs[0].records) == (0, 999)


@pytest.mark.parametrize("pages", range(5))
def test_a_start_that_meets_a_full_disk_leaves_the_ledger_sound(small_disk, tmp_path, pages):
    host = Host(small_disk)
    host.folder = tmp_path
    host.bundle()
    fill(small_disk, spare=pages * 4096)
    with pytest.raises(OSError, match="No space"):
        host.begin("n" * 4000)
    (small_disk / "filler").unlink()
    host.bundle()
    audit = verify(host.export(), host.trust)
    assert audit.exit_code == 0
    assert sorted(os.listdir(host.state_dir / "runs")) == [run.id for run in audit.runs]


def test_appends_and_checkpoints_from_two_threads_keep_every_record(host):
    run, stop = host.begin(), threading.Event()

    def checkpoints():
        while not stop.is_set():
            host.store.checkpoint()

    with ThreadPoolExecutor() as pool:
        worker = pool.submit(checkpoints)
        for number in range(10007):
            run.append([denial(number)])
            if number % 7 == 0:
                run.flush()
        stop.set()
        worker.result()
    host.finish(run)
    urls = [record.url for record in list(verified_records(host.export(run)))[1:-1]]
    assert urls == [denial(number).url for number in range(10007)]


def test_a_name_that_is_not_utf8_is_recorded_escaped(host):
    exported = host.bundle(command=["cat", os.fsdecode(b"caf\xe9"), "é"])
    assert next(verified_records(exported)).command == ["cat", "caf\\xe9", "é"]


def test_a_record_too_long_to_verify_is_counted_as_lost(host, monkeypatch):
    monkeypatch.setattr("miraged.evidence.files.MAX_LINE", 2000)
    result = verify(host.bundle(denial(url="u" * 2000), denial()), host.trust)
    assert (result.reasons(), result.runs[0].records) == (["1 event lost"], 4)
    with pytest.raises(MiragedError, match="too long to record"):
        host.begin(command=["c" * 2000])


def keep_writing(state_dir, rng):
    store = Store(state_dir)
    runs = [store.resume(run) for run in store.unfinished()]
    while True:
        if len(runs) < 3:
            runs.append(store.begin(start(), POLICY))
        run = rng.choice(runs)
        run.append([denial(number) for number in range(rng.randrange(30))])
        run.flush()
        if rng.random() < 0.3:
            runs.remove(run)
            store.finish(run, end())
        store.checkpoint()


def test_sigkill_at_200_random_moments_never_reads_as_tampering(host, monkeypatch):
    monkeypatch.setattr(ledger, "SNAPSHOT_EVERY", 16)
    host.bundle()
    rng, trust, heads = random.Random(3), host.trust, []
    for attempt in range(200):
        if not (pid := os.fork()):
            try:
                keep_writing(host.state_dir, random.Random(attempt))
            finally:
                os._exit(1)
        time.sleep(rng.uniform(0, 0.025))
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        bundle.export(host.state_dir, state.kept_runs(host.state_dir)[-1], host.folder / "now")
        assert verify(host.folder / "now", trust).exit_code in (0, 3)
        heads.append(checkpoint_in((host.folder / "now/checkpoint").read_text()))
        shutil.rmtree(host.folder / "now")
    host.restart()
    for run in host.store.unfinished():
        host.finish(host.store.resume(run))
    audit, last = verify(host.export(), trust), checkpoint_in(host.store.ledger.note)
    assert audit.exit_code == 0
    assert len(audit.runs) > 10
    assert {verify(host.export(run), trust).exit_code for run in audit.runs} == {0}
    for old in heads:
        proof = host.store.ledger.consistency_proof(old.size, last.size)
        assert merkle.consistent(old.size, old.root, last.size, last.root, proof)


def test_those_who_race_to_make_the_first_key_get_the_same_one(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        keys = set(pool.map(lambda _: Keyring(tmp_path / "s").signers()[0].key, range(8)))
    assert [str(key) for key in keys] == state.public_keys(tmp_path / "s")
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_the_origin_cannot_change_under_a_ledger(host):
    with pytest.raises(MiragedError, match=r"for the origin host\.example\.test"):
        Store(host.state_dir, "other.example.test")


def test_a_name_means_its_newest_run(host, tmp_path):
    runs = [host.begin("twice") for _ in range(11)]
    bundle.export(host.state_dir, "twice", tmp_path / "out")
    assert json.loads((tmp_path / "out/bundle.json").read_text())["run"] == runs[-1].id
    with pytest.raises(MiragedError, match="no run with the id or name"):
        bundle.export(host.state_dir, "../keys", tmp_path / "other")


@pytest.mark.parametrize("planted", ["work", "work/out", "work/out/events.jsonl"])
def test_an_export_follows_no_link_planted_during_the_run(host, tmp_path, planted):
    run, destination = host.begin(), bundle.check_destination(tmp_path / "work/out")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / planted).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / planted).symlink_to(tmp_path / "elsewhere")
    with pytest.raises(MiragedError, match=r"is a link|not empty"):
        bundle.export(host.state_dir, run.id, destination)
    assert os.listdir(tmp_path / "elsewhere") == []


def test_a_destination_may_be_empty_or_below_the_users_own_link(host, tmp_path):
    (tmp_path / "real/out").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real")
    bundle.export(host.state_dir, host.begin().id, bundle.check_destination(tmp_path / "link/out"))
    with pytest.raises(MiragedError, match="not empty"):
        bundle.check_destination(tmp_path / "real/out")
