"""Outbox and collector, with the test as the broker between them."""

import itertools
import os
import shutil
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from miraged.errors import MiragedError
from miraged.evidence import clock, state
from miraged.evidence.entries import Entry
from miraged.evidence.keyring import Keyring
from miraged.evidence.note import EvidenceError
from miraged.evidence.signatures import LOG, Signer
from miraged.evidence.trust import Trust
from miraged.evidence.verify import verify
from miraged.fleet import messages, outbox
from miraged.fleet.collector import Collector
from miraged.fleet.messages import Parcel, Piece
from tests.support.broker import alerts
from tests.support.evidence import Host, alert, denial, miraged, witness

NAME = "host_example_test"
SUBJECT = f"miraged.evidence.{NAME}"


class Link:
    def __init__(self, host, folder):
        self.host, self.folder, self.counter = host, folder, itertools.count(1)
        self.outbox, self.mirror = outbox.Outbox(host.state_dir), folder / "hosts" / NAME
        folder.mkdir()
        self.open()

    def open(self):
        self.collector = Collector(self.folder, {self.host.origin: self.host.trust})

    def wrap(self, parcel):
        parcel.serial = next(self.counter)
        return messages.wrap(parcel, self.host.store.keys.signers())

    def pending(self):
        return list(map(self.wrap, self.outbox.parcels()))

    def deliver(self, sent, subject=SUBJECT):
        return self.collector.take([(next(self.counter), subject, message) for message in sent])

    def settle(self, sent=()):
        if resend := self.deliver([*sent, *self.pending()]).get(NAME):
            self.outbox.rewind(resend.offset)
            assert not self.deliver(self.pending())

    @property
    def rules(self):
        return [alert["rule"] for alert in alerts(self.folder)]

    @property
    def kept(self):
        return sorted(path.name for path in self.folder.glob("bundles/*/*"))

    def assert_whole(self, *runs):
        """Byte for byte what the host would export."""
        assert self.kept == sorted(run.id for run in runs)
        for run in runs:
            kept = self.folder / "bundles" / NAME / run.id
            assert verify(kept, self.host.trust, run.id).exit_code == 0
            for file in self.host.export(run).iterdir():
                assert (kept / file.name).read_bytes() == file.read_bytes()


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path, [witness(1)])


@pytest.fixture
def link(host, tmp_path, monkeypatch):
    monkeypatch.setattr(outbox, "PIECE", 1500)
    return Link(host, tmp_path / "fleet")


def work(host):
    first, second = host.begin("first"), host.begin("second", b'{"a":"%b"}' % (b"p" * 4000))
    host.log(first, *map(denial, range(25)))
    host.log(second, denial())
    host.finish(first)
    host.finish(second)
    return first, second


def test_the_copy_serves_as_a_state_folder(host, link):
    runs = work(host)
    host.log(host.begin("live"), denial(7))
    link.settle()
    link.assert_whole(*runs)
    assert link.rules == []
    assert b"live denied GET" in miraged("events", "--state-dir", link.mirror).stdout
    assert not list(link.folder.rglob("*.key"))


def test_any_one_message_may_be_lost(host, link):
    for lost in itertools.count():
        runs, sent = work(host), link.pending()
        if lost == len(sent):
            break
        host.store.ledger.commit([Entry("heartbeat", clock.now())])
        link.settle(sent[:lost] + sent[lost + 1 :])
        assert {run.id for run in runs} <= set(link.kept)
    assert (lost > 5, link.rules) == (True, [])


def test_either_side_may_restart_after_any_message(host, link):
    runs = work(host)
    for message in link.pending():
        link.deliver([message])
        link.collector.close()
        link.open()
    link.outbox = outbox.Outbox(host.state_dir)  # Its cursor was never saved.
    link.settle()
    link.assert_whole(*runs)
    assert link.rules == []
    link.outbox.save()
    assert not list(outbox.Outbox(host.state_dir).parcels())


def test_a_full_disk_just_before_an_entry_loses_nothing(host, link, monkeypatch):
    def fail(_):
        raise OSError

    runs, sent = work(host), link.pending()
    monkeypatch.setattr(link.collector._hosts[NAME].mirror.ledger, "copy", fail)
    with pytest.raises(OSError):
        link.deliver(sent)
    link.collector.close()
    link.open()
    link.settle(sent)
    link.assert_whole(*runs)
    assert link.rules == []


def test_a_bundle_waits_for_its_cosignatures(host, link):
    run, witnesses, host.witnesses = host.begin(), host.witnesses, ()
    host.finish(run)
    link.settle()
    assert link.kept == []
    host.witnesses = witnesses
    host.cosign()
    link.settle()
    link.assert_whole(run)


def test_a_replay_is_reported_and_changes_nothing(host, link):
    runs, sent = work(host), link.pending()
    link.deliver(sent)
    link.collector.close()
    link.open()
    link.deliver(sent * 2)
    link.assert_whole(*runs)
    assert link.rules == ["fleet.replayed"]


@pytest.mark.parametrize("forgery", ["stranger", "edited", "noise"])
def test_a_forgery_is_reported_and_does_not_displace_the_real_message(host, link, forgery):
    runs, sent = work(host), link.pending()
    parcel = messages.unwrap(sent[0], host.trust.logs)
    forged = {
        "stranger": messages.wrap(parcel, [Signer(host.origin, LOG, bytes(32))]),
        "edited": sent[0].replace(b"first", b"other"),
        "noise": b"\xff\x1b[2J\n\n",
    }
    link.settle([forged[forgery], *sent])
    link.assert_whole(*runs)
    assert link.rules == ["fleet.forged"]


@given(st.binary())
def test_any_body_is_a_parcel_or_an_evidence_error(body):
    signer = Signer("host", LOG, bytes(32))
    message = f"{signer.sign(messages._signed_text('host', body))}\n".encode() + body
    with pytest.raises(EvidenceError, match="malformed"):
        messages.unwrap(message, [signer.key])


def test_an_unknown_host_is_reported_and_makes_no_folder(host, link):
    work(host)
    link.deliver(link.pending(), "miraged.evidence.stranger")
    assert (link.rules, os.listdir(link.folder / "hosts")) == (["fleet.unknown_host"], [NAME])


@pytest.mark.parametrize("longer", [False, True])
def test_a_second_history_is_a_fork_and_the_first_is_kept(host, link, tmp_path, longer):
    host.begin()
    shutil.copytree(host.state_dir, tmp_path / "twin/state")
    run = host.store.resume(*host.store.unfinished())
    host.log(run, alert())
    link.settle()
    journal = (link.mirror / state.JOURNAL).read_bytes()
    twin = Host(tmp_path / "twin", host.witnesses)
    twin.finish(twin.store.resume(run.id))
    link.outbox = outbox.Outbox(twin.state_dir)
    if longer:  # It sends only what lies past the collector's copy.
        work(twin), link.pending(), work(twin)
    link.settle()
    assert (link.rules, link.kept) == (["fleet.fork"], [])
    assert (link.mirror / state.JOURNAL).read_bytes() == journal
    (proof,) = link.mirror.glob("rejected/*.message")
    assert messages.unwrap(proof.read_bytes(), host.trust.logs).journal


def test_adding_to_a_finished_run_is_a_fork(host, link):
    host.finish(run := host.begin())
    host.store.ledger.commit([Entry("end", clock.now(), run.id, size=9, length=1, root="")])
    link.settle()
    assert link.rules == ["fleet.fork"]


@pytest.mark.parametrize("rule", ["fleet.tampered", "fleet.missing"])
def test_one_bad_log_is_reported_and_the_others_are_kept(host, link, rule):
    first, second = work(host)
    log = state.run_folder(host.state_dir, first.id) / "events.jsonl"
    if rule == "fleet.missing":
        shutil.rmtree(log.parent)
    else:
        log.write_bytes(log.read_bytes().replace(b"test/7", b"test/8"))
    link.settle()
    link.assert_whole(second)
    assert [(a["rule"], a["run"]) for a in alerts(link.folder)] == [(rule, first.id)]


def test_a_run_that_is_not_clean_is_kept_and_reported(host, link):
    host.bundle(alert())
    link.settle()
    assert (link.rules, len(link.kept)) == (["fleet.not_clean"], 1)


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"pieces": [Piece("../../escape", "events.jsonl", 0, b"x")]}, "fleet.forged"),
        ({"pieces": [Piece("0-" + "a" * 32, "../escape", 0, b"x")]}, "fleet.forged"),
        ({"journal": b"not a ledger\n"}, "fleet.tampered"),
        ({"journal": b'{"type":"witnessed","time":"","note":"x"}\n'}, "fleet.tampered"),
    ],
)
def test_a_host_that_signs_nonsense_harms_nothing(host, link, changes, rule):
    link.deliver([link.wrap(Parcel(link.outbox.cursor.offset, **changes))])
    assert (link.rules, list(link.folder.parent.rglob("escape"))) == ([rule], [])
    runs = work(host)
    link.settle()
    link.assert_whole(*runs)


def test_collecting_goes_on_across_a_rotation(host, link):
    run = host.begin()
    Keyring(host.state_dir).rotate()
    link.collector.close()
    link.open()
    host.finish(run)
    Keyring(host.state_dir).retire()
    link.settle()
    link.assert_whole(run)


def test_silence_is_reported_once_and_a_replay_does_not_end_it(host, link):
    host.begin()
    link.deliver(sent := link.pending())
    link.collector.look_for_silence(60)
    time.sleep(0.02)
    link.deliver(sent)
    for _ in range(2):
        link.collector.look_for_silence(0.02)
    host.begin()
    link.settle()
    link.collector.look_for_silence(0)
    assert link.rules == ["fleet.replayed", "fleet.silent", "fleet.silent"]


def test_two_hosts_may_not_share_a_subject(tmp_path):
    trusts = {
        origin: Trust([Signer(origin, LOG, bytes(32)).key], quorum="none")
        for origin in ("a/b", "a.b")
    }
    with pytest.raises(MiragedError, match="share the subject a_b"):
        Collector(tmp_path, trusts)


@pytest.mark.parametrize(("count", "commits"), [(1024, 1), (1025, 2)])
def test_a_commit_holds_at_most_1024_entries(host, count, commits):
    place = host.store.ledger.place
    host.store.add_pruned({f"{index}-{'a' * 32}": "age" for index in range(count)})
    assert len(list(state.commits(host.state_dir, place.offset, place.index))) == commits


def test_no_number_of_entries_at_once_makes_a_parcel_that_a_broker_refuses(host, tmp_path):
    link = Link(host, tmp_path / "fleet")
    host.store.add_pruned({f"{index}-{'a' * 32}": "age" for index in range(10_007)})
    sent = link.pending()
    assert max(map(len, sent)) < 1 << 20
    link.settle(sent)
    assert (link.mirror / state.JOURNAL).read_bytes() == (
        host.state_dir / state.JOURNAL
    ).read_bytes()
    assert link.rules == []
