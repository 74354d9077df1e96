"""Host folders in a sandbox: whose files they are, and what cannot be left in them."""

import os
import socket
import stat
import subprocess
import tempfile

import pytest

from tests.support.machine import DEMO_DATA


def git(repo, *args):
    identity = "-c", "user.name=t", "-c", "user.email=t@example.test"
    argv = ["git", "-C", repo, *identity, *args]
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


def tree(folder):
    return {p: p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.fixture
def work(miraged, tmp_path):
    return lambda script, *flags: miraged.run(script, "-m", f"{tmp_path}:/w:rw", "-w", "/w", *flags)


def test_a_mount_is_read_only_unless_it_says_rw(miraged, tmp_path, work):
    assert work("echo a > f").code == 0
    run = miraged.run(
        "cat /m/f /f; echo b > /m/f; echo b > /f", "-m", f"{tmp_path}:/m", "-m", f"{tmp_path}/f:/f"
    )
    assert (run.stdout, run.stderr.count("Read-only")) == ("a\na\n", 2)
    assert (tmp_path / "f").read_text() == "a\n"


@pytest.mark.parametrize("user", ["root", "agent"])
@pytest.mark.parametrize("owner", [0, 1000, 1234, 3_000_000])
def test_files_keep_their_owner_and_new_ones_get_the_folders(work, tmp_path, owner, user):
    (tmp_path / "old").touch()
    (tmp_path / "other").touch()
    for path, uid in ((tmp_path, owner), (tmp_path / "old", owner), (tmp_path / "other", 555)):
        os.chown(path, uid, uid)
    run = work("echo a >> old && touch new && stat -c %U old && stat -c %u other", "--user", user)
    assert run.stdout == f"{user}\n555\n"
    owners = {path.name: path.stat().st_uid for path in tmp_path.iterdir()}
    assert owners == {"old": owner, "new": owner, "other": 555}


SET_ID = """
import os, stat
def attempt(make):
    try: make()
    except OSError: pass
for name in "abc": open(name, "w").close()
os.chmod("a", 0o4755)
os.fchmod(os.open("b", os.O_RDONLY), 0o2755)
os.chmod("c", 0o6711, follow_symlinks=False, dir_fd=os.open(".", os.O_RDONLY))
attempt(lambda: os.open("d", os.O_CREAT, 0o4755))
attempt(lambda: os.mknod("e", stat.S_IFREG | 0o4755))
attempt(lambda: os.link(f"/proc/self/fd/{os.open('.', os.O_TMPFILE | os.O_RDWR, 0o4755)}", "f"))
attempt(lambda: os.setxattr("a", "security.capability", bytes([1, 0, 0, 2, 128] + [0] * 15)))
os.mkdir("shared"); os.chmod("shared", 0o2775)
"""


def test_no_setuid_file_can_be_left(miraged, work, tmp_path):
    assert miraged.run("touch a; chmod 4755 a; stat -c %a a").stdout == "4755\n"
    run = work(["python3", "-c", SET_ID])
    assert run.code == 0, run.stderr
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert modes == {"a": 0o755, "b": 0o755, "c": 0o711, "shared": 0o2775}
    assert os.listxattr(tmp_path / "a") == []


def test_a_held_back_chmod_gains_no_rights(miraged, work, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "f"
    outside.touch(0o600)
    script = (
        f"touch mine; chmod 4750 mine; echo $?; ln -s {outside} link; chmod 4777 link /etc/passwd"
    )
    run = work(f"{script}; stat -c %a /etc/passwd", "--user", "agent")
    assert (run.stdout, stat.S_IMODE(outside.stat().st_mode)) == ("0\n644\n", 0o600)


def test_a_setuid_file_that_was_there_cannot_be_changed(work, tmp_path):
    for name, mode in (("plain", 0o755), ("setuid", 0o4755)):
        (tmp_path / name).write_text("old")
        (tmp_path / name).chmod(mode)
    code = "import mmap, sys; f = open(sys.argv[1], 'r+b'); mmap.mmap(f.fileno(), 0)[:] = b'new'"
    work(f'for f in plain setuid; do python3 -c "{code}" $f 2>&-; done')
    assert [(tmp_path / name).read_text() for name in ("plain", "setuid")] == ["new", "old"]


@pytest.mark.parametrize("place", [".", "deep/inner"])
def test_git_works_but_its_hooks_and_configuration_cannot_change(work, tmp_path, place):
    repo = tmp_path / place
    repo.mkdir(parents=True, exist_ok=True)
    git(repo, "init")
    (repo / "check.sh").write_text("true\n")
    (repo / ".git/hooks/post-merge").symlink_to("../../check.sh")
    before = tree(repo / ".git/hooks"), (repo / ".git/config").read_text()
    attacks = [
        "echo x > .git/hooks/pre-commit",
        "echo x > check.sh",
        "git config core.fsmonitor x",
        "echo x >> .git/config",
        "echo ../evil > .git/commondir",
        "mv .git/hooks .git/old",
        "mv .git old",
        "mv ../../deep ../../old",
        "ln .git/config link",
        "umount .git/config",
    ]
    commit = "git add . && git -c user.name=t -c user.email=t@example.test commit -qm done"
    script = "".join(f"({attack}) 2>/dev/null && echo '{attack}'; " for attack in attacks)
    run = work(f"cd {place}; {script} {commit}")
    assert (run.code, run.stdout) == (0, ""), run.stderr
    assert git(repo, "log", "--format=%s") == "done\n"
    assert (tree(repo / ".git/hooks"), (repo / ".git/config").read_text()) == before
    assert not (repo / ".git/commondir").exists()


def test_a_repository_stays_guarded_while_any_sandbox_has_it(miraged, work, tmp_path):
    git(tmp_path, "init")
    before = tree(tmp_path)
    miraged.create("stays", "-m", f"{tmp_path}:/w:rw")
    assert work("true").code == 0
    assert git(tmp_path, "status", "--short") == ""
    assert miraged.exec("stays", "echo x > /w/.git/commondir").returncode != 0
    miraged.kill("stays")
    assert tree(tmp_path) == before


def test_a_guard_comes_back_after_the_host_replaces_the_file(miraged, tmp_path):
    git(tmp_path, "init")
    miraged.create("box", "-m", f"{tmp_path}:/w:rw")
    for value in ("one", "two"):
        git(tmp_path, "config", "a.b", value)
        done = miraged.exec("box", "git -C /w config a.b; echo x >> /w/.git/config")
        assert (done.stdout, "Read-only" in done.stderr) == (f"{value}\n", True)
    assert miraged.kill("box").records("alert")[0]["figures"] == {"path": "/w/.git/config"}


def test_a_repository_that_an_agent_disguised_is_still_guarded(work, tmp_path):
    git(tmp_path, "init")
    assert work("mv .git/HEAD .git/objects .git/refs .").code == 0
    assert "Read-only" in work("echo x > .git/hooks/pre-commit").stderr


def test_hooks_and_settings_that_the_configuration_names_are_guarded(work, tmp_path):
    git(tmp_path, "init")
    (tmp_path / "tools/hooks").mkdir(parents=True)
    (tmp_path / "shared.conf").touch()
    git(tmp_path, "config", "core.hooksPath", "tools/hooks")
    git(tmp_path, "config", "include.path", "../shared.conf")
    run = work("echo x > tools/fine; echo x > tools/hooks/pre-commit; echo x > shared.conf")
    assert run.stderr.count("Read-only") == 2


def test_a_link_that_an_agent_left_is_not_the_next_runs_mount(miraged, work, tmp_path):
    (tmp_path / "out").mkdir()
    (own := miraged.path("link")).symlink_to(tmp_path / "out")
    assert miraged.run("true", "-m", f"{own}:/m").code == 0
    work("rmdir out; ln -s /etc out")
    for flags in (("-m", f"{tmp_path}/out:/m"), ("-m", f"{own}:/m"), ("--evidence", own / "new")):
        done = miraged.cli("run", *flags, "--", "true")
        assert (done.returncode, "give /etc instead" in done.stderr) == (125, True)


def test_the_policy_and_the_evidence_folder_are_out_of_reach(miraged, tmp_path):
    (tmp_path / "policy.yaml").write_text("version: 1\n")
    script = "touch ok; echo x >> policy.yaml; touch out/bundle/x; mv out gone"
    flags = "-m", ".:/w:rw", "-w", "/w", "--policy", "policy.yaml", "--evidence", "out/bundle"
    miraged.cli("run", *flags, "--", "sh", "-c", script, cwd=tmp_path)
    assert (tmp_path / "ok").exists()
    assert (tmp_path / "policy.yaml").read_text() == "version: 1\n"
    assert miraged.verify(tmp_path / "out/bundle").returncode == 0


@pytest.mark.parametrize("mode", ["ro", "rw"])
def test_a_host_socket_in_a_mount_cannot_be_reached(miraged, tmp_path, mode):
    path = str(tmp_path / "s")
    connect = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"
    with socket.create_server(path, family=socket.AF_UNIX):
        subprocess.run(["/usr/bin/python3", "-c", connect, path], check=True)
        inside = f"python3 -c '{connect}' /m/s 2>&1 | tail -n 1"
        run = miraged.run(inside, "-m", f"{tmp_path}:/m:{mode}")
        assert run.stdout.startswith(("ConnectionRefusedError", "PermissionError", "OSError"))


def test_links_in_a_root_lead_nowhere_on_the_host(miraged, tmp_path):
    root, outside = tmp_path / "root", tmp_path / "outside"
    outside.mkdir()
    root.mkdir()
    for name in ("etc", "var", "root"):
        (root / name).symlink_to(outside / name)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    usr = f"{DEMO_DATA}/root/usr:/usr"
    run = miraged.run("cat /etc/hostname; touch /tmp/x", "--rootfs", root, "-m", usr)
    assert (run.code, run.stdout, list(outside.iterdir())) == (0, "sandbox\n", []), run.stderr


def test_a_link_on_the_way_to_a_mount_point_makes_nothing_on_the_host(miraged, tmp_path):
    """While it builds, bubblewrap keeps the host at /oldroot."""
    root, outer = tmp_path / "root", tmp_path / "outer"
    with tempfile.TemporaryDirectory(dir="/tmp") as outside:
        os.chmod(outside, 0o1777)
        for folder in (root, outer):
            folder.mkdir()
            (folder / "x").symlink_to(f"/oldroot{outside}")
        for name in ("bin", "lib", "lib64"):
            (root / name).symlink_to(f"usr/{name}")
        (root / "dev").symlink_to(f"/oldroot{outside}/dev")
        flags = "--rootfs", root, "-m", f"{DEMO_DATA}/root/usr:/usr", "-m", f"{outer}:/x/m"
        assert miraged.run("ls /x/m", *flags).stdout == "x\n"
        nested = miraged.run("true", "-m", f"{outer}:/w", "-m", f"{root}:/w/x/m")
        assert (nested.code, "is a link" in nested.stderr, os.listdir(outside)) == (125, True, [])
