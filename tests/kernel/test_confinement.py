"""What is left to the gate and miraged's other unprivileged processes."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

NOBODY = 65534
CONFINED, UNPRIVILEGED = f"confine({NOBODY})", f"become({NOBODY}, {NOBODY})"


def attempt(drop, action, **env):
    code = f"import os, socket, ssl\nfrom miraged.kernel.privileges import *\n{drop}\n{action}"
    argv = [sys.executable, "-I", "-c", code]
    return subprocess.run(argv, env=env, capture_output=True, text=True, check=False)


@pytest.fixture
def folder():
    """One that any user may read and write."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name).chmod(0o777)
        Path(name, "file").write_text("x")
        Path(name, "file").chmod(0o666)
        yield name


@pytest.mark.parametrize(
    "action",
    [
        "open('{folder}/file').read()",
        "open('{folder}/file', 'a')",
        "open('{folder}/new', 'x')",
        "os.listdir('{folder}')",
        "os.unlink('{folder}/file')",
        "os.listdir('/proc')",
        "os.execv('/usr/bin/true', ['true'])",
    ],
)
def test_it_cannot_do_what_any_other_user_can(folder, action):
    action = action.format(folder=folder)
    assert "PermissionError" in attempt(CONFINED, action).stderr
    assert attempt(UNPRIVILEGED, action).returncode == 0


def test_it_still_resolves_names_and_reads_the_roots_it_was_given(folder):
    action = "print(socket.gethostbyname('localhost'), open(os.environ['SSL_CERT_FILE']).read())"
    assert attempt(CONFINED, action, SSL_CERT_FILE=f"{folder}/file").stdout == "127.0.0.1 x\n"


def test_with_no_descriptor_left_its_event_loop_sheds_a_connection():
    action = """
async def fill():
    client, listener = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
    listener.bind("")
    await asyncio.get_running_loop().create_unix_server(asyncio.Protocol, sock=listener)
    client.connect(listener.getsockname())
    resource.setrlimit(resource.RLIMIT_NOFILE, (os.dup(0), 100))
    await asyncio.sleep(0.01)
    print(client.recv(1, socket.MSG_DONTWAIT))
uvloop.new_event_loop().run_until_complete(fill())
"""
    done = attempt(f"import asyncio, resource, uvloop\n{CONFINED}", action)
    assert done.stdout == "b''\n", done.stderr
