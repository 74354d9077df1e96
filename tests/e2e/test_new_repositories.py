"""What an agent leaves for the host's git to run is set aside when its sandbox ends."""

import json
import os
import signal
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from miraged.zones.disarm import inert_lines
from tests.e2e.test_mounts import git, tree
from tests.support.instance import until

COMMIT = "git -c user.name=t -c user.email=t@example.test commit -qm done --allow-empty"
NESTED = f"git init -q sub && (cd sub && {COMMIT}) && git add sub 2>&-"
ARM = "config core.fsmonitor 'touch {ran} #'"
DEEP = "/".join(["d" * 200] * 12)

# Each makes `git status` at the top of the mount run a command.
TRAPS = {
    "config": f"{NESTED}; git -C sub {ARM}",
    "include": f"{NESTED}; cd sub; git {ARM}; mv .git/config x; git config include.path ../x",
    "link": f"{NESTED}; git -C sub {ARM}; mv sub/.git/config x; ln -s ../../x sub/.git/config",
    "gitfile": f"{NESTED}; git -C sub {ARM}; mv sub/.git x; echo 'gitdir: ../x' > sub/.git",
    "commondir": f"{NESTED}; cp -r sub/.git x; git --git-dir x {ARM}; rm x/HEAD;"
    "echo ../../x > sub/.git/commondir",
    "hook": f"{NESTED}; cd sub; touch -d @9 f; git add f; touch -d @99 f; cd .git/hooks;"
    "echo 'touch {ran}' > post-index-change; chmod +x post-index-change",
    "past PATH_MAX": f"{NESTED}; git -C sub {ARM}; mkdir -p {DEEP}; ln -s {DEEP} a;"
    f"mkdir -p a/{DEEP}; ln -s a/{DEEP} b; mv sub/.git b/x; ln -s ../b/x sub/.git",
}


@pytest.fixture
def repo(tmp_path):
    git(tmp_path, "init", "repo")
    yield tmp_path / "repo"
    subprocess.run(["rm", "-rf", tmp_path / "repo"], check=True)


def obeyed(repo):
    subprocess.run(["git", "-C", repo, "status"], capture_output=True, check=False)
    if found := (ran := repo.with_name("ran")).exists():
        ran.unlink()
    return found


def lay(instance, repo, trap):
    instance.create("box", "-m", f"{repo}:/w:rw", "-w", "/w")
    instance.exec("box", trap.format(ran=repo.with_name("ran")), check=True)


@pytest.mark.parametrize("trap", TRAPS.values(), ids=TRAPS)
def test_the_hosts_git_runs_nothing_of_a_new_repository(miraged, repo, trap):
    own = (repo / ".git/config").read_text()
    lay(miraged, repo, trap)
    assert obeyed(repo)
    miraged.exec("box", "test ! -e sub/f || touch -d @999 sub/f", check=True)
    [alert] = miraged.kill("box").records("alert")
    assert not obeyed(repo)
    assert (alert["rule"], (repo / ".git/config").read_text()) == ("mount.disarmed", own)


def test_the_repository_still_works_and_nothing_is_lost(miraged, repo):
    script = f"{NESTED}; cd sub; git remote add origin https://a.example.test/r; git {ARM}"
    run = miraged.run(script, "-m", f"{repo}:/w:rw", "-w", "/w")
    [aside] = repo.glob("sub/.git/config.untrusted-*")
    assert ("fsmonitor" in aside.read_text(), "mount.disarmed" in run.stderr) == (True, True)
    assert run.records("alert")[0]["figures"] == {"count": 1, "which": str(aside)}
    assert git(repo / "sub", "log", "--format=%s") == "done\n"
    assert git(repo / "sub", "remote", "get-url", "origin") == "https://a.example.test/r\n"
    assert miraged.verify(run.bundle).returncode == 0


def test_honest_clones_and_the_hosts_own_repositories_are_left_alone(miraged, repo):
    git(repo, "config", "alias.x", "!true")
    (repo / ".git/hooks/pre-push").touch()
    (below := repo / "below").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "none", below], check=True)
    git(below, "init")
    git(below, "config", "alias.x", "!true")
    before = tree(below)
    script = f"{COMMIT}; git clone -q . a; git clone -q --bare . b; git worktree add -q c"
    run = miraged.run(script, "-m", f"{repo}:/w:rw", "-w", "/w")
    after = tree(below)
    subprocess.run(["umount", below], check=True)
    assert (run.code, run.records("alert"), after) == (0, [], before), run.stderr
    assert list(repo.rglob("*untrusted*")) == []


def test_hooks_that_were_named_and_missing_cannot_be_supplied(miraged, repo):
    git(repo, "config", "core.hooksPath", "hooks")
    miraged.run("mkdir hooks; touch hooks/pre-commit", "-m", f"{repo}:/w:rw", "-w", "/w")
    [hook] = repo.glob("*/pre-commit")
    assert hook.parent.name.startswith("hooks.untrusted-")


@pytest.mark.parametrize("target", ["tools", "{repo}/elsewhere"])
def test_nor_can_a_link_on_the_way_to_them(miraged, repo, target):
    git(repo, "config", "core.hooksPath", "tools/hooks")
    miraged.run(f"ln -s {target.format(repo=repo)} /w/tools", "-m", f"{repo}:/w:rw")
    assert [path.name.partition("-")[0] for path in repo.glob("tools*")] == ["tools.untrusted"]


def test_nor_can_a_new_work_tree_supply_them(miraged, repo):
    git(repo, "config", "core.hooksPath", "hooks")
    (repo / "hooks").mkdir()
    script = f"{COMMIT}; git worktree add -q --detach sub; mkdir sub/hooks; touch sub/hooks/x"
    miraged.run(script, "-m", f"{repo}:/w:rw", "-w", "/w")
    [hook] = repo.glob("sub/*/x")
    assert (hook.parent.name[:15], (repo / "hooks").is_dir()) == ("hooks.untrusted", True)


@pytest.mark.parametrize(
    ("place", "script"),
    [
        (".git", ":"),
        (".git/w", "g=.git/w/.git; mkdir -p $g; cp .git/HEAD $g; echo ../.. > $g/commondir"),
    ],
)
def test_nor_can_the_git_folder_or_a_work_tree_hidden_in_it(miraged, repo, place, script):
    git(repo, "config", "core.hooksPath", "own")
    script += f"; mkdir {place}/own; touch {place}/own/x"
    miraged.run(script, "-m", f"{repo}:/w:rw", "-w", "/w")
    [hook] = repo.glob(f"{place}/*/x")
    assert hook.parent.name.startswith("own.untrusted-")


def test_using_up_the_mounts_inodes_spares_no_hook(miraged, repo):
    (small := repo / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "nr_inodes=100", "none", small], check=True)
    script = f"git init -q; git {ARM}; touch .git/hooks/pre-commit; touch $(seq 100)"
    run = miraged.run(script, "-m", f"{small}:/w:rw", "-w", "/w")
    [hook] = small.glob(".git/*/pre-commit")
    subprocess.run(["umount", small], check=True)
    assert hook.parent.name.startswith("hooks.untrusted-")
    assert run.records("alert", rule="mount.unchecked")


def test_odd_configurations_cost_the_host_no_descriptor_and_no_disk(instance, repo):
    script = """printf '[user]\\nname = a\\n[alias]' > c
        for i in $(seq 50); do
            mkdir -p a$i/config a$i/hooks b$i/.git; ln c b$i/.git/config
        done"""
    descriptors = f"/proc/{instance.start().daemon.pid}/fd"
    instance.run("true", "-m", f"{repo}:/w:rw")
    before = len(os.listdir(descriptors))
    instance.run(script, "-m", f"{repo}:/w:rw", "-w", "/w")
    assert len(os.listdir(descriptors)) < before + 25
    assert [path.stat().st_size for path in repo.glob("b*/.git/config")] == [0] * 50


def test_a_sandbox_that_died_with_the_daemon_is_cleared_up_after_too(instance, repo):
    lay(instance.start(), repo, TRAPS["config"])
    instance.stop(signal.SIGKILL)
    [saved] = instance.state.glob("sandboxes/*.json")
    os.kill(json.loads(saved.read_text())["zone"]["init"], signal.SIGKILL)
    assert obeyed(repo)
    instance.start()
    until(lambda: not instance.ps())
    assert not obeyed(repo)


def test_a_mount_that_was_swapped_for_another_folder_is_reported_and_spared(miraged, repo):
    miraged.create("box", "-m", f"{repo}:/w:rw")
    os.rename(repo, repo.with_name("old"))
    git(repo.parent, "init", "repo")
    git(repo, "config", "alias.x", "!true")
    assert [alert["rule"] for alert in miraged.kill("box").records("alert")] == ["mount.unchecked"]
    assert git(repo, "config", "alias.x") == "!true\n"


PIECES = [
    "[core]",
    '[remote "a"]',
    "[alias]",
    "\tbare = ",
    "url = ",
    "fsmonitor = x",
    *'\n\r\\"#[ ',
]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_git_finds_only_inert_settings_in_what_is_kept(config):
    kept = b"\n".join(inert_lines(config.encode()))
    argv = ["git", "config", "-f", "-", "--list", "--name-only"]
    names = subprocess.run(argv, input=kept, capture_output=True, check=True).stdout.split()
    assert set(names) <= {b"core.bare", b"remote.a.url"}
