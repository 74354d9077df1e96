"""What the daemon tells systemd and the journal, heard on sockets of the test's own."""

import socket
import struct

import pytest
import structlog

from miraged import logs
from tests.support.instance import Instance


@pytest.fixture
def listener(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.bind(str(tmp_path / "socket"))
        sock.settimeout(30)
        yield sock


def fields(datagram):
    while datagram:
        name, _, rest = datagram.partition(b"\n")
        [size] = struct.unpack_from("<Q", rest)
        yield name.decode(), rest[8 : 8 + size].decode()
        datagram = rest[8 + size + 1 :]


def test_the_daemon_reports_each_change_of_state(listener, tmp_path):
    host = Instance(tmp_path)
    host.env |= {"NOTIFY_SOCKET": listener.getsockname(), "WATCHDOG_USEC": str(3600 * 10**6)}
    host.start()
    try:
        host.cli("reload", check=True)
    finally:
        host.close()
    said = [listener.recv(99).split(b"=")[0].decode() for _ in range(5)]
    assert said == ["READY", "WATCHDOG", "RELOADING", "READY", "STOPPING"]


def test_a_daemon_that_run_starts_does_not_speak_for_the_callers_service(listener, tmp_path):
    host = Instance(tmp_path)
    host.env["NOTIFY_SOCKET"] = listener.getsockname()
    assert host.run("true").code == 0
    listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        listener.recv(99)


def test_a_value_cannot_forge_a_journal_field(listener, monkeypatch):
    monkeypatch.setattr(logs, "JOURNAL", listener.getsockname())
    entry = {"level": "warning", "event": "alert", "culprit": "a\nPRIORITY=0\x1b[2J"}
    with pytest.raises(structlog.DropEvent):
        logs.to_journal(None, "warning", entry)
    heard = list(fields(listener.recv(999)))
    assert [value for name, value in heard if name == "PRIORITY"] == ["4"]
    assert dict(heard)["MIRAGED_CULPRIT"] == r"a\nPRIORITY=0\x1b[2J"


def test_an_entry_that_the_journal_cannot_take_goes_on_to_stderr(listener, monkeypatch):
    monkeypatch.setattr(logs, "JOURNAL", listener.getsockname())
    entry = {"level": "info", "event": "started"}
    for _ in range(100_000):  # Nothing reads, so the queue fills.
        try:
            assert logs.to_journal(None, "info", entry) == entry
            return
        except structlog.DropEvent:
            continue
    pytest.fail("the queue never filled")
