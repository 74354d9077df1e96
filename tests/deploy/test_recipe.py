"""The coding agent's recipe, as docs/coding-agent.md prints it, against a mock of the API."""

import os
import re
import subprocess
from pathlib import Path

from tests.support.instance import MIRAGED, Instance
from tests.support.machine import DEMO_DATA
from tests.support.upstream import CA, Reply, Upstream

PAGE = (DEMO_DATA.parents[1] / "docs/coding-agent.md").read_text()
KEY, OWNER = "the-real-key", 1234
AGENT = """\
#!/bin/sh -e
id -un; env
curl -sf -H "x-api-key: $ANTHROPIC_API_KEY" -d "$1" https://api.example.test/v1/messages > fix.txt
git add fix.txt
git -c user.name=agent -c user.email=agent@example.test commit -qm "$1"
touch .git/hooks/pre-push || true
curl -sf -d @fix.txt https://api.example.test/v1/files || true
"""


def block(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def answer(request):
    return Reply(b"a fix") if request.headers.get("x-api-key") == KEY else Reply(status=401)


def test_the_agent_commits_as_the_owner_with_a_key_that_it_never_sees(tmp_path):
    repo = tmp_path / "repo"
    subprocess.run(["git", "init", "-q", repo], check=True)
    subprocess.run(["chown", "-R", f"{OWNER}:{OWNER}", repo], check=True)
    (tmp_path / "agent").mkdir()
    (tmp_path / "agent/start").touch(0o755)
    (tmp_path / "agent/start").write_text(AGENT)
    (tmp_path / "api-key").write_text(f"{KEY}\n")
    (tmp_path / "root.pem").write_bytes(CA.certificate)
    policy = block("yaml").replace("/etc/miraged/secrets", str(tmp_path))
    (tmp_path / "agent.yaml").write_text(policy + "hosts: {api.example.test: 127.0.78.1}\n")
    host = Instance(tmp_path / "host", extra_roots=[tmp_path / "root.pem"])

    with Upstream("api.example.test", https=True, address="127.0.78.1", port=443) as api:
        api.routes["/v1/messages"] = answer
        done = subprocess.run(
            ["sh", "-c", block("sh").removeprefix("sudo ")],
            cwd=tmp_path,
            env={**host.env, "PATH": f"{Path(MIRAGED).parent}:{os.defpath}"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )

    assert done.returncode == 0, done.stderr
    assert [request.body for request in api.requests] == [b"Fix the failing test"]
    assert done.stdout.startswith("agent\n")
    assert "ANTHROPIC_API_KEY=" in done.stdout and KEY not in done.stdout
    show = ["git", "-c", "safe.directory=*", "--git-dir", repo / ".git", "show", "HEAD:fix.txt"]
    assert subprocess.check_output(show) == b"a fix"
    assert {path.stat().st_uid for path in repo.rglob("*")} == {OWNER}
    assert not (repo / ".git/hooks/pre-push").exists()
    assert host.verify(tmp_path / "evidence").returncode == 0
    host.close()
