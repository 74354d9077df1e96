import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection

import pytest
from hypothesis import given
from hypothesis import strategies as st

from miraged.daemon.witness_client import Reply
from miraged.daemon.witness_peer import AnchorError, Peer
from miraged.errors import MiragedError
from miraged.evidence import merkle, witness_server
from miraged.evidence.note import Checkpoint, Note, Signature, checkpoint_in
from miraged.evidence.settings import WitnessServer
from miraged.evidence.signatures import LOG, Key, Signer, signed_by
from miraged.evidence.witness import RefusedError, Request, Witness
from tests.support.evidence import denial, miraged, witness

SIGNER = Signer("host.example.test", LOG, bytes(32))
LOGS = {SIGNER.key.name: [SIGNER.key]}


def status(server, body):
    try:
        server.add_checkpoint(body)
    except RefusedError as refusal:
        return refusal.status
    return 200


def signed(size, root):
    text = str(Checkpoint(SIGNER.key.name, size, root))
    return Note(text, [SIGNER.sign(text)])


def post(port, body, path="/add-checkpoint", headers=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    connection.request("POST", path, body, headers or {})
    response = connection.getresponse()
    return response.status, response.getheader("Content-Type"), response.read().decode()


def test_the_exchanges_recorded_with_litewitness_replay(test_data, tmp_path):
    for script in json.loads((test_data / "torchwood/add-checkpoint.json").read_text()):
        requests = [exchange["request"] for exchange in script["exchanges_in_order"]]
        expected = [exchange["status"] for exchange in script["exchanges_in_order"]]
        if script["file"] == "litewitness.txt":
            expected[1:3] = [400, 404]  # Base64 that is not canonical, and an unknown origin.
        origin = Request.parse(requests[0].encode()).note.text.partition("\n")[0]
        logs = {origin: [Key.parse(script["log_vkey"], LOG)]}
        server = Witness(tmp_path / script["file"], "w.example.test", logs)
        assert [status(server, request.encode()) for request in requests] == expected


@pytest.mark.parametrize(("more", "expected"), [("a\nb\n", 200), ("a\n\nb\n", 400)])
def test_extension_lines_are_cosigned_unless_one_is_empty(tmp_path, more, expected):
    server, text = Witness(tmp_path, "w.example.test", LOGS), signed(1, bytes(32)).text + more
    note = Note(text, [SIGNER.sign(text), Signature("odd\x7fname", bytes(4), b"unknown")])
    assert status(server, bytes(Request(0, [], note))) == expected
    if expected == 200:
        cosigned = Note.parse(str(note) + server.add_checkpoint(bytes(Request(1, [], note))))
        assert signed_by(cosigned, [server.signer.key])


def test_the_exchanges_recorded_with_sigsum_replay(test_data, tmp_path):
    data = json.loads((test_data / "witness-and-tpm/sigsum-witness-transcript.json").read_text())
    key = Key.parse(data["log_vkey"], LOG)
    server = Witness(tmp_path, "w.example.test", {key.name: [key]})
    for exchange in data["exchanges"]:
        # Sigsum refuses what the specification allows.
        expected = 200 if exchange["case"] == "extension line" else exchange["status"]
        assert status(server, exchange["request"].encode()) == expected, exchange["case"]


class NoProofs:
    def consistency_proof(self, old, new):
        return []


def ask(key, note, *replies):
    replies = list(replies)

    async def reply(_):
        return Reply(0, *replies.pop(0))

    peer = Peer(WitnessServer("http://w.example.test", str(key)), NoProofs(), reply)
    return asyncio.run(peer.cosign(str(note)))


def test_the_client_accepts_sigsums_cosignatures(test_data):
    data = json.loads((test_data / "witness-and-tpm/sigsum-witness-transcript.json").read_text())
    for exchange in data["exchanges"][:3]:
        note = Request.parse(exchange["request"].encode()).note
        signature = ask(data["witness_vkey"], note, (200, exchange["response"].encode()))
        assert str(signature) == exchange["response"]


@pytest.mark.parametrize(
    ("replies", "rule"),
    [
        ([(409, b"6\n")], "witness.rollback"),
        ([(409, b"5\n"), (409, b"5\n")], "witness.fork"),
        ([(409, b"3\n"), (422, b"")], "witness.fork"),
        ([(409, b"?"), (409, b"?")], "witness.setup"),
        ([(404, b"\x1b[2J")], "witness.setup"),
        ([(200, b"\xff")], "witness.setup"),
        ([(200, str(witness(1).cosign("other\n", 1)).encode())], "witness.setup"),
        ([(200, str(witness(2).cosign(signed(5, bytes(32)).text, 1)).encode())], "witness.setup"),
        ([(200, str(witness(1).cosign(signed(5, bytes(32)).text, 0)).encode())], "witness.setup"),
        ([(429, b"")], ""),
        ([(503, b"")], ""),
    ],
)
def test_the_client_tells_a_fork_from_a_fault(replies, rule):
    with pytest.raises(AnchorError) as caught:
        ask(witness(1).key, signed(5, bytes(32)), *replies)
    assert caught.value.rule == rule
    assert str(caught.value).isprintable()


def test_of_two_histories_offered_at_once_only_one_is_cosigned(tmp_path, monkeypatch):
    """Each waits for the other between reading the old head and storing the new."""
    servers = [Witness(tmp_path, "w.example.test", LOGS) for _ in range(2)]
    first, *seconds = merkle.leaf_hashes([b"start", b"one", b"other"])
    assert status(servers[0], bytes(Request(0, [], signed(1, first)))) == 200
    both, consistent = threading.Barrier(2), merkle.consistent

    def lingering(*args):
        with pytest.raises(threading.BrokenBarrierError):
            both.wait(0.2)
        return consistent(*args)

    monkeypatch.setattr(merkle, "consistent", lingering)
    bodies = [bytes(Request(1, [s], signed(2, merkle.node_hash(first, s)))) for s in seconds]
    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(status, servers, bodies)) == [200, 409]


def test_no_bytes_but_a_signed_checkpoint_are_cosigned(tmp_path):
    server, good = Witness(tmp_path, "w", LOGS), bytes(Request(0, [], signed(1, bytes(32))))

    @given(st.integers(0, len(good)), st.integers(0, 3), st.binary(max_size=3))
    def refuses(at, cut, added):
        body = good[:at] + added + good[at + cut :]
        assert body == good or status(server, body) != 200

    refuses()
    assert status(server, bytes(Request(0, [], signed(0, bytes(32))))) != 200


def test_a_witness_remembers_through_sigkill(host, serve):
    server, run = serve(), host.begin()
    first = Note.parse(host.store.ledger.note)
    code, _, line = post(server.port, bytes(Request(0, [], first)))
    assert code == 200
    assert signed_by(Note.parse(str(first) + line), [server.key])
    server.kill()
    server.start()
    host.log(run, denial())
    second = Note.parse(host.store.ledger.note)
    assert post(server.port, bytes(Request(0, [], second))) == (409, "text/x.tlog.size", "1\n")
    proof = host.store.ledger.consistency_proof(1, checkpoint_in(str(second)).size)
    assert post(server.port, bytes(Request(1, proof, second)))[0] == 200


def test_a_witness_that_lost_its_memory_does_not_start(tmp_path):
    Witness(tmp_path, "w", LOGS)
    (tmp_path / "witness.db").unlink()
    with pytest.raises(MiragedError, match="new key"):
        Witness(tmp_path, "w", LOGS)


def test_requests_past_the_limits_are_refused_and_service_goes_on(serve):
    server = serve()
    assert post(server.port, b"", "/other")[0] == 404
    assert post(server.port, b"", headers={"Content-Length": str(1 << 40)})[0] == 413
    assert post(server.port, b"", headers={"Content-Length": "-1"})[0] == 411
    with ExitStack() as stack:
        for _ in range(witness_server.MAX_PER_ADDRESS + 1):
            idle = socket.create_connection(("127.0.0.1", server.port), 5, ("127.0.0.2", 0))
            stack.enter_context(idle)
        assert idle.recv(1) == b""
        assert post(server.port, b"old x")[0] == 400


def test_a_first_key_needs_a_name_and_then_keeps_it(tmp_path):
    command = ["witness", "--state-dir", tmp_path, "--print-key"]
    assert b"--name" in miraged(*command).stderr
    key = miraged(*command, "--name", "w.example.test").stdout
    assert key.startswith(b"w.example.test+")
    assert miraged(*command).stdout == key
