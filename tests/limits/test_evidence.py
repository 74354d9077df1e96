"""Limits on evidence, keys and witnesses."""

import io
import socket
import threading
import zipfile
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

from miraged.daemon.witnessing import Witnessing
from miraged.evidence import clock, files, folder, replay
from miraged.evidence.entries import Entry, Header, encode
from miraged.evidence.keyring import Keyring
from miraged.evidence.note import Note
from miraged.evidence.settings import WitnessServer as Setting
from miraged.evidence.settings import WitnessSettings
from miraged.evidence.signatures import LOG, Signer
from miraged.evidence.stream import Stream
from miraged.evidence.trust import Trust
from miraged.evidence.verify import verify
from miraged.evidence.verify_stream import verify_stream
from miraged.evidence.witness import Witness
from miraged.evidence.witness_server import WitnessServer
from miraged.text import text
from tests.limits.trial import KIB, MEMORY, MIB, capped, each, status
from tests.support.evidence import Host, witness
from tests.support.instance import until

SIGNER = Signer("host.example.test", LOG, bytes(32))


def line(size, _):
    return files.read_line(io.BytesIO(b"a" * (size - 1) + b"\nmore"))


def cut(size, _):
    return text(b"a" * size).lstrip("a")


def signatures(count, _):
    return Note.parse("text\n\n" + str(SIGNER.sign("text\n")) * count)


def policy(size, path):
    host = Host(path / str(size))
    run = host.begin(policy=b"{}".ljust(size))
    host.finish(run)
    return verify(host.export(run)).tampered


def trust_file(size, path):
    """As many keys and groups as fit."""
    lines = [f"log {Signer('a', LOG, n.to_bytes(32)).key}" for n in range(5000)]
    lines += [f"witness 0 {witness(1).key}", *(f"group {n + 1} 1 {n}" for n in range(35_000))]
    (path / "trust").write_text("\n".join([*lines, "quorum 35000"]).ljust(size))
    return Trust.by_origin(path / "trust")


def zip_member(packed):
    def attempt(size, path):
        member = zipfile.ZipInfo("events.jsonl")
        with zipfile.ZipFile(path / "zip", "w") as archive:
            archive.writestr(member, bytes(packed))
            member.file_size = size
        with folder.open_files(path / "zip") as found:
            return found

    return attempt


def origin(length, path):
    return Keyring(path / str(length), "o" * length)


def keys(count, path):
    keyring = Keyring(path / str(count))
    for _ in range(count - 1):
        keyring.rotate()
    assert len(keyring.signers()) == count


def witnesses(count, path):
    servers = [Setting("http://127.0.0.1:1", str(witness(n).key)) for n in range(count)]
    return Witnessing(Host(path / str(count)).store, WitnessSettings(servers), None, 65534, print)


def live_runs(count, _):
    ledger = replay.Replay(
        Header(format="miraged-ledger", run="", index=0, peaks=[], keys=[]), None, None
    )
    start = encode(Entry("start", clock.now(), name="a", size=1, length=1)) + b"\n"
    for _ in range(count):
        ledger.check_of(ledger.entry(start))


def lag(entries, path):
    """A quorum that comes this many entries after the checkpoint that it signs."""
    host = Host(path / str(entries))
    host.finish(host.begin())
    note, ledger = Note.parse(host.store.ledger.note), host.store.ledger
    note.signatures.append(witness(1).cosign(note.text, int(clock.seconds(clock.now()))))
    host.store._commit([Entry("heartbeat", clock.now())] * entries)
    ledger.witnessed, host.witnesses = True, [witness(1)]
    host.store.add_witnessed(str(note), None, True)
    host.store._commit([Entry("heartbeat", clock.now())])
    stream = io.BytesIO(b"".join(Stream(host.state_dir, None, follow=False).signed()))
    return "; ".join(verify_stream(stream, host.trust).unanchored)


def skew(seconds, path):
    (host := Host(path / str(seconds), [witness(1)])).finish(run := host.begin())
    (verified := verify(host.export(run), host.trust)).runs[0].seconds_before_witness = seconds
    return "; ".join(verified.misdated(host.trust.tolerance))


@each(
    ("evidence", "at most 16 MiB", 16 * MIB, line, "limit of 16 MiB"),
    ("evidence", "over 4,096 bytes is cut", 4096, cut, "\\...4097:"),
    ("evidence", "100 signatures", 100, signatures, "1 to 100"),
    ("evidence", "over 16 MiB", 16 * MIB, zip_member(9), "zip bomb"),
    ("evidence", "250-fold", 250 * 10**5, zip_member(10**5), "zip bomb"),
    ("evidence", "20,000 runs", 20_000, live_runs, "20000 live"),
    ("evidence", "8,191 entries back", 8191, lag, "quorum"),
    ("policy", "8 MiB", 8 * MIB, policy, "over 8 MiB"),
    ("reviewing", "at most 1 MiB", MIB, trust_file, "at most 1048576 bytes"),
    ("reviewing", "over 5 minutes", 300, skew, "5 minutes before"),
    ("witnesses", "up to 200 characters", 200, origin, "up to 200 characters"),
    ("witnesses", "50 keys", 50, keys, "keys retire"),
    ("witnesses", "50 witnesses", 50, witnesses, "at most 50"),
)
def test_evidence_may_reach_a_limit_and_not_pass_it(limit, tmp_path):
    with capped():
        limit.check(tmp_path)


@pytest.fixture
def server(tmp_path):
    with WitnessServer(Witness(tmp_path, "w", {}), "127.0.0.1", 0) as serving:
        threading.Thread(target=serving.serve_forever, args=(0.01,), daemon=True).start()
        yield serving
        serving.shutdown()


def request(size, server, source="127.0.0.1"):
    """The body is nonsense, so a request that is read gets 400."""
    with closing(HTTPConnection(*server.server_address, 10, (source, 0))) as client:
        try:
            client.request("POST", "/add-checkpoint", bytes(size))
            reply = client.getresponse()
        except ConnectionError:
            return "dropped"
        return "" if reply.status == 400 else reply.read().decode()


def connections(source):
    def attempt(count, server):
        with ExitStack() as stack:
            stack.callback(until, lambda: not server._peers)
            for held in range(1, count):
                stack.enter_context(socket.create_connection(server.server_address, 9, (source, 0)))
                if not held % 100:  # Past the listener's backlog, each would wait a second.
                    until(lambda held=held: len(server._peers) == held)
            return request(1, server, source)

    return attempt


@pytest.mark.timeout(30)
@each(
    ("witnesses", "at most 128 KiB", 128 * KIB, request, "over 131072 bytes"),
    ("witnesses", "512 connections", 512, connections("127.0.0.1"), "dropped"),
    ("witnesses", "32 from any one address", 32, connections("127.0.0.2"), "dropped"),
)
def test_a_witness_serves_up_to_a_limit_and_not_past_it(limit, server):
    """Each thread reserves its stack, so this measures memory instead of capping it."""
    before = status("VmRSS")
    limit.check(server)
    assert status("VmRSS") - before < MEMORY
