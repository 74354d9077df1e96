import errno
import io
import os
import re
import shutil
import time
from pathlib import Path

import pytest
import yaml

from miraged.evidence import clock, state
from miraged.evidence.entries import Entry
from miraged.evidence.retention import prune, prune_if_due
from miraged.evidence.settings import RetentionSettings
from miraged.evidence.stream import Stream
from miraged.evidence.verify import verify
from miraged.evidence.verify_stream import verify_stream
from tests.support.evidence import Host, denial, miraged, witness
from tests.support.instance import Instance, until


def aged(host, name, days, finish=True, records=1):
    host.log(run := host.begin(name), *map(denial, range(records)))
    if finish:
        host.finish(run)
    folder, then = state.run_folder(host.state_dir, run.id), time.time() - days * 86400
    for path in (folder, *folder.iterdir()):
        os.utime(path, (then, then))
    return run


def audit(host):
    host.cosign()
    return {run.name: run.pruned_for for run in verify(host.export(), host.trust).runs}


def test_old_runs_go_on_the_record_and_the_rest_still_verify(witnessed):
    spanning = witnessed.begin("spanning")
    old, recent = aged(witnessed, "old", 181), aged(witnessed, "recent", 179)
    exported = witnessed.export(old)
    assert prune(witnessed.store, RetentionSettings()) == 1
    witnessed.finish(spanning)
    assert state.kept_runs(witnessed.state_dir) == [spanning.id, recent.id]
    assert audit(witnessed) == {"spanning": "", "old": "age", "recent": ""}
    for bundle in (
        exported,
        witnessed.export(recent),
        witnessed.export(),
        witnessed.export(spanning),
    ):
        assert verify(bundle, witnessed.trust).exit_code == 0
    assert old.id not in (bundle / "ledger.jsonl").read_text()
    printed = miraged("verify", witnessed.export(), "--trust", witnessed.trust_file).stdout
    assert b"pruned for age at" in printed


def test_over_the_size_the_oldest_go_but_never_a_live_or_fresh_one(host):
    aged(host, "live", 500, finish=False, records=1000)
    for name, days in (("second", 2), ("first", 3), ("fresh", 0.01)):
        aged(host, name, days, records=1000)
    prune(host.store, RetentionSettings(size=650_000))
    assert audit(host) == {"live": "", "second": "", "first": "size", "fresh": ""}
    prune(host.store, RetentionSettings(size=0, days=0.001))
    assert audit(host) == {"live": "", "second": "age", "first": "size", "fresh": ""}


def test_a_pruned_run_reads_differently_from_one_that_was_just_deleted(host):
    aged(host, "kept", 0), aged(host, "pruned", 200)
    shutil.rmtree(state.run_folder(host.state_dir, aged(host, "deleted", 0).id))
    prune(host.store, RetentionSettings())
    stream = b"".join(Stream(host.state_dir, None, follow=False).signed())
    assert [run.incomplete for run in verify_stream(io.BytesIO(stream), host.trust).runs] == [
        [],
        ["its records were pruned"],
        ["its records were not supplied"],
    ]


@pytest.mark.parametrize("step", ["miraged.evidence.files.write_at", "shutil.rmtree"])
def test_a_full_disk_is_freed_and_a_crash_loses_no_entry(host, monkeypatch, step):
    def fail(*_):
        raise OSError(errno.ENOSPC, "full")

    aged(host, "old", 200)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(step, fail)
        prune(host.store, RetentionSettings())
    assert not list(host.state_dir.glob("runs/*/*"))
    host.restart()
    prune(host.store, RetentionSettings())
    assert audit(host) == {"old": "age"}
    assert (os.listdir(host.state_dir / "runs"), host.store.unfinished()) == ([], [])


def test_a_daemon_that_starts_often_measures_the_logs_only_now_and_then(host):
    for expected in (1, 0):
        aged(host, "old", 200)
        assert prune_if_due(host.store, RetentionSettings()) == expected


def test_the_daemon_prunes_as_the_manual_says(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/disk.md").read_text()
    settings = yaml.safe_load(re.search(r"```yaml\n(retention:.*?)```", manual, re.DOTALL)[1])
    assert RetentionSettings() == RetentionSettings(days=180, size=20 << 30)
    instance, host = Instance(tmp_path, **settings), Host(tmp_path)
    aged(host, "old", 181)
    recent = aged(host, "recent", 179)
    host.store.close()
    try:
        instance.start()
        until(lambda: os.listdir(host.state_dir / "runs") == [recent.id])
    finally:
        instance.close()
    assert audit(host) == {"old": "age", "recent": ""}


def test_pruning_does_not_excuse_a_run_with_no_end(host):
    host.store.ledger.commit([Entry("pruned", clock.now(), host.begin().id, cause="age")])
    assert "no end" in verify(host.export(), host.trust).tampered


def test_the_ledger_grows_no_faster_than_the_manual_says(tmp_path):
    host = Host(tmp_path, [witness(n) for n in range(3)])

    def cost(action):
        def size():
            return sum(path.stat().st_size for path in (host.state_dir / "ledger").iterdir())

        before = size()
        for _ in range(16):
            action()
        return (size() - before) / 16

    def heartbeat():
        host.store.ledger.commit([Entry("heartbeat", clock.now())])

    run = host.begin()
    checkpoint = cost(heartbeat)
    assert checkpoint < 350
    assert cost(host.cosign) < 350 + 3 * 150
    host.witnesses = ()
    assert cost(lambda: host.log(run, denial())) < checkpoint + 250
