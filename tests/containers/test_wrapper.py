"""miraged-runc, called as runc is, by Podman and by containerd."""

import ctypes
import errno
import json
import os
import socket
import subprocess

import pytest
import yaml

from miraged.kernel import seccomp
from tests.support.containers import FAR, Container, mount
from tests.support.instance import Instance, select, until
from tests.support.upstream import CA, Upstream

PROBE = """
import ctypes, os, socket, sys, urllib.request as web
def attempt(act):
    try: return act()
    except OSError: return "refused"
print(attempt(lambda: socket.create_connection(tuple(sys.argv[1:3]), 9).recv(9).decode()))
ways = (socket.AF_PACKET, socket.SOCK_RAW), (socket.AF_INET, 10)  # SOCK_PACKET
print(*{attempt(lambda: socket.socket(*way) and "packets") for way in ways})
print("refused" if ctypes.CDLL(None).unshare(0x10000000) else "unshared")
if len(sys.argv) > 3:
    print(web.urlopen(sys.argv[3]).read().decode())
    os.environ.clear()  # Now by DNS, and the system's store.
    print(web.build_opener().open(sys.argv[3]).read().decode())
    sys.exit(7)
"""
CONTAINED = ["refused"] * 3 + ["served"] * 2


@pytest.fixture(scope="module")
def upstream(_site):
    with Upstream(https=True) as server:
        server.routes["/a"] = b"served"
        yield server


@pytest.fixture(scope="module")
def miraged(_site, upstream, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wrapped")
    (folder / "roots.pem").write_bytes(CA.certificate)
    policy = {"version": 1, "allow": [{"url": f"{upstream.url}/a"}], "hosts": upstream.hosts}
    (folder / "web.yaml").write_text(yaml.safe_dump(policy))
    (folder / "trial.yaml").write_text("version: 1\nmode: audit")
    shared = Instance(folder, extra_roots=[folder / "roots.pem"]).start()
    yield shared
    shared.close()


@pytest.fixture
def probe(canary):
    return ["python3", "-ISc", PROBE, FAR[4], str(canary.port)]


def wrapped(site, miraged, policy=None, **options):
    annotations = {"miraged.policy": policy} if policy else {}
    return Container(site, runtime=site.wrapper(miraged), annotations=annotations, **options)


def test_run_is_contained_from_its_first_instruction(miraged, site, upstream, probe):
    box = wrapped(site, miraged, "web", command=[*probe, f"{upstream.url}/a"])
    (box.bundle / "root/etc/resolv.conf").unlink()
    config = (box.bundle / "config.json").read_bytes()
    done = box.runc("run", "-b", box.bundle, box.name, check=False)
    assert (done.stdout.split(), done.returncode) == (CONTAINED, 7), done.stderr
    events = until(lambda: select(found := miraged.events(box.name), "end") and found)
    assert {"seccomp", "CA and proxy variables", "from the start"} < set(events[0]["enforced"])
    assert select(events, "exec")[0]["path"].endswith("python3")
    allowed = select(events, "http", verdict="allow")
    assert sum(record.get("stage") != "open" for record in allowed) == 2
    assert (box.bundle / "config.json").read_bytes() == config
    assert not list(box.bundle.glob("root/etc/ssl/certs/*"))
    assert site.run("ls", "/run/runc", "/run/miraged-runc").stdout.split() == [
        "/run/miraged-runc:",
        "/run/runc:",
    ]


def test_audit_mode_alters_nothing_and_no_policy_is_no_network(miraged, site, probe):
    for policy, outcome in (("trial", ["hello", "packets", "unshared"]), (None, ["refused"] * 3)):
        box = wrapped(site, miraged, policy).create()
        box.runc("start", box.name)
        assert box.runc("exec", box.name, *probe).stdout.split() == outcome
        assert ("https_proxy" in box.runc("exec", box.name, "env").stdout) == (policy is None)
    assert (
        "CAP_NET_ADMIN"
        in box.runc("exec", "--cap", "CAP_NET_ADMIN", box.name, "true", check=False).stderr
    )


def test_no_exec_runs_before_the_container_is_attached(miraged, site):
    box = wrapped(site, miraged).create()
    early = box.runc("exec", box.name, "echo", "began", check=False)
    assert (early.stdout, "start it first" in early.stderr) == ("", True)
    box.runc("start", box.name)
    assert box.runc("exec", box.name, "echo", "began").stdout == "began\n"


def test_a_call_newer_than_the_engine_s_profile_is_still_unknown(miraged, site):
    """libc falls back on an older call after ENOSYS, and not after EPERM."""
    resolve = seccomp.library()["seccomp_syscall_resolve_num_arch"]
    resolve.restype = ctypes.c_char_p
    names = [name.decode() for number in range(447) if (name := resolve(0, number))]
    profile = {
        "defaultAction": "SCMP_ACT_ERRNO",
        "architectures": [f"SCMP_ARCH_{os.uname().machine.upper()}"],
        "syscalls": [{"names": names, "action": "SCMP_ACT_ALLOW"}],
    }
    code = "import ctypes as c; c.CDLL(None, use_errno=True).syscall(999); print(c.get_errno())"
    box = wrapped(
        site,
        miraged,
        command=["python3", "-ISc", code],
        edit=lambda config: config["linux"].update(seccomp=profile),
    )
    assert int(box.runc("run", "-b", box.bundle, box.name).stdout) == errno.ENOSYS


def test_a_container_with_a_user_namespace_gets_the_ca_too(miraged, site, upstream, probe):
    def remap(config):
        ids = [{"containerID": 0, "hostID": 300_000, "size": 65536}]
        config["linux"] |= {"uidMappings": ids, "gidMappings": ids}
        config["linux"]["namespaces"].append({"type": "user"})
        config["root"]["path"] = "/run/mapped"

    box = wrapped(site, miraged, "web", command=[*probe, f"{upstream.url}/a"], edit=remap)
    site.run(
        "sh", "-c", f"cp -a {box.bundle}/root /run/mapped; chown -hR 300000:300000 /run/mapped"
    )
    done = box.runc("run", "-b", box.bundle, box.name, check=False)
    assert done.stdout.split() == CONTAINED, done.stderr
    assert "user namespace" in miraged.events(box.name)[0]["enforced"]


def test_a_docker_label_picks_the_policy(miraged, site, tmp_path):
    box = wrapped(site, miraged, command=["true"])
    (kept := tmp_path / "containers" / box.name).mkdir(parents=True)
    (kept / "hostname").touch()
    (kept / "config.v2.json").write_text('{"Config": {"Labels": {"miraged.policy": "trial"}}}')
    box.config["mounts"].append(mount(kept / "hostname", "/etc/hostname"))
    (box.bundle / "config.json").write_text(json.dumps(box.config))
    box.runc("run", "-b", box.bundle, box.name)
    assert miraged.events(box.name)[0]["mode"] == "audit"


def test_a_link_in_the_image_brings_in_no_file_of_the_hosts(miraged, site, tmp_path):
    (tmp_path / "private").write_text("of the host")
    box = wrapped(site, miraged, command=["cat", "/etc/ssl/certs/ca-certificates.crt"])
    (store := box.bundle / "root/etc/ssl/certs").mkdir(parents=True)
    (store / "ca-certificates.crt").symlink_to(tmp_path / "private")
    shown = box.runc("run", "-b", box.bundle, box.name).stdout
    assert "BEGIN CERTIFICATE" in shown
    assert "of the host" not in shown
    assert (tmp_path / "private").read_text() == "of the host"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"policy": "audit"}, "not a policy in"),
        ({"policy": "../web"}, "(trial, web)"),
        ({"capabilities": ["CAP_SYS_ADMIN"]}, "CAP_SYS_ADMIN"),
        ({"edit": lambda config: config["linux"]["namespaces"].pop()}, "host's network"),
        ({"edit": lambda config: config.pop("process")}, "not an OCI configuration"),
    ],
)
def test_what_cannot_be_contained_never_begins(miraged, site, options, words):
    box = wrapped(site, miraged, command=["echo", "began"], **options)
    log = box.bundle / "log"
    done = box.runc(
        "--log", log, "--log-format=json", "run", "-b", box.bundle, box.name, check=False
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert words in done.stderr
    assert words in json.loads(log.read_text().split("\n")[-2])["msg"]


def test_with_no_daemon_nothing_begins(instance, site):
    box = wrapped(site, instance, command=["echo", "began"])
    done = box.runc("run", "-b", box.bundle, box.name, check=False)
    assert (done.stdout, "no daemon is up" in done.stderr) == ("", True)


@pytest.fixture
def podman(site, tmp_path):
    def call(runtime, *words, **options):
        places = (
            f"--{name}=/run/podman-{name}" for name in ("root", "runroot", "network-config-dir")
        )
        flags = "--storage-driver=vfs --cgroup-manager=cgroupfs --events-backend=none"
        if words[0] == "run":
            limits = "--ulimit=nofile=1024:1024 --ulimit=nproc=1024:1024 --pids-limit=0"
            words = ("run", *limits.split(), "--cap-add=NET_RAW", "-v/usr:/usr:ro", *words[1:])
        return site.run("podman", "--runtime", runtime, *places, *flags.split(), *words, **options)

    call.root = site.root(tmp_path / "root")
    return call


def test_podman_with_the_wrapper_as_its_runtime(miraged, site, upstream, probe, podman):
    runtime = site.wrapper(miraged)
    notes = "--annotation=miraged.policy=web", "--annotation=miraged.name=pod"
    podman(runtime, "run", "-d", "--name=pod", *notes, "--rootfs", podman.root, "sleep", "99")
    done = podman(runtime, "exec", "pod", *probe, f"{upstream.url}/a", check=False)
    assert (done.stdout.split(), done.returncode) == (CONTAINED, 7), done.stderr
    podman(runtime, "rm", "-f", "-t0", "pod")
    events = until(lambda: select(found := miraged.events("pod"), "end") and found)
    assert [r["type"] for r in events if r.get("verdict") == "deny"] == ["socket"]
    assert not select(events, "alert")


def test_podman_passes_a_terminal_and_an_exit_code_through(miraged, site, podman):
    command = "--rootfs", podman.root, "sh", "-c", "tty; exit 5"
    done = podman(site.wrapper(miraged), "run", "--rm", "-t", *command, check=False)
    assert (done.stdout.strip(), done.returncode) == ("/dev/pts/0", 5), done.stderr


def test_podman_attached_while_it_runs(miraged, probe, podman):
    podman("runc", "run", "-d", "--name=live", "--rootfs", podman.root, "sleep", "99")
    assert podman("runc", "exec", "live", *probe).stdout.split() == ["hello", "packets", "unshared"]
    pid = podman("runc", "inspect", "-f", "{{.State.Pid}}", "live").stdout.strip()
    miraged.cli("attach", "--pid", pid, "--name", "live", check=True)
    assert podman("runc", "exec", "live", *probe).stdout.split()[0] == "refused"
    miraged.cli("detach", "live", check=True)
    assert podman("runc", "exec", "live", *probe).stdout.split()[0] == "hello"
    podman("runc", "rm", "-f", "-t0", "live")


def test_containerd_with_the_wrapper_as_its_runc(miraged, site, upstream, probe, tmp_path):
    settings, address = tmp_path / "config.toml", "/run/own.sock"
    settings.write_text(
        'version = 2\nroot = "/run/own-root"\nstate = "/run/own-state"\n'
        'disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n'
    )
    argv = [*site.enter, "containerd", "--config", settings, "--address", address]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as daemon:
        try:
            until(lambda: not site.run("test", "-S", address, check=False).returncode)
            done = site.run(
                "ctr", "--address", address, "run", "--rm", "--runc-binary", site.wrapper(miraged),
                "--annotation=miraged.policy=web", "--seccomp", "--cpu-shares=0", "--rootfs",
                "--env=PATH=/usr/bin",
                "--mount=type=bind,src=/usr,dst=/usr,options=rbind:ro",
                site.root(tmp_path / "root"), "task", *probe, f"{upstream.url}/a", check=False,
            )  # fmt: skip
        finally:
            daemon.terminate()
    assert (done.stdout.split(), done.returncode) == (CONTAINED, 7), done.stderr
    assert len(select(miraged.events("task"), "http", verdict="allow")) == 2


def test_an_exec_may_trace_only_the_containers_own_processes(miraged, site):
    def shared(config):
        config["linux"]["namespaces"].remove({"type": "pid"})

    for edit in (None, shared):
        box = wrapped(site, miraged, edit=edit).create()
        box.runc("start", box.name)
        tracer = {"args": ["true"], "capabilities": {"bounding": ["CAP_SYS_PTRACE"]}}
        (file := box.bundle / "process.json").write_text(json.dumps(box.config["process"] | tracer))
        for words in (("-p", file, box.name), ("--cap", "CAP_SYS_PTRACE", box.name, "true")):
            done = box.runc("exec", *words, check=not edit)
            assert ("CAP_SYS_PTRACE" in done.stderr) == bool(edit)


def test_an_exec_may_not_take_up_tracing_from_the_containers_bounding_set(miraged, site):
    def shared(config):
        config["linux"]["namespaces"].remove({"type": "pid"})
        config["process"] |= {"user": {"uid": 9, "gid": 9}, "noNewPrivileges": True}
        config["process"]["capabilities"] = {"bounding": ["CAP_SYS_PTRACE"]}

    box = wrapped(site, miraged, edit=shared).create()
    box.runc("start", box.name)
    box.runc("exec", box.name, "true")
    done = box.runc("exec", "--user=0", "--no-new-privs=false", box.name, "true", check=False)
    assert "CAP_SYS_PTRACE" in done.stderr


@pytest.mark.parametrize("source", ["nothing", "state", "cgroups"])
def test_an_exec_gains_no_power_over_mounts_that_were_allowed_for_lack_of_it(miraged, site, source):
    weak = {"user": {"uid": 9, "gid": 9}, "noNewPrivileges": True, "capabilities": {}}
    path = {"nothing": "/usr", "state": miraged.state, "cgroups": "/sys/fs/cgroup"}[source]
    own = {"destination": "/sys/fs/cgroup", "type": "cgroup", "source": "cgroup"}
    box = wrapped(
        site,
        miraged,
        mounts=[own, mount(path, "/x", "ro")],
        edit=lambda c: c["process"].update(weak),
    ).create()
    box.runc("start", box.name)
    box.runc("exec", "--user=8", box.name, "true")
    root = box.config["process"] | {"args": ["true"], "user": {"uid": 0, "gid": 0}}
    (file := box.bundle / "process.json").write_text(json.dumps(root))
    for flag in ("--user=0:0", "--cap=CAP_DAC_OVERRIDE", "--no-new-privs=false", f"-p={file}"):
        done = box.runc("exec", flag, box.name, "true", check=source == "nothing")
        assert ("the mount at /x" in done.stderr) == (source != "nothing")


def test_an_exec_brings_in_no_socket_of_the_hosts_and_stays_in_the_cgroup(miraged, site):
    box = wrapped(site, miraged).create()
    box.runc("start", box.name)
    for family in (socket.AF_UNIX, socket.AF_INET):
        with socket.socket(family) as passed:
            keeping = "sh", "-c", 'exec "$@" 3<&0 </dev/null', "sh", box.runtime
            for words in ((box.runtime, "exec", "-d"), (*keeping, "exec", "--preserve-fds=1")):
                local = family == socket.AF_UNIX
                done = site.run(*words, box.name, "true", stdin=passed, check=local)
                assert ("network socket" in done.stderr) != local
    box.cgroup.with_name(f"{box.name}-next").mkdir()
    done = box.runc("exec", f"--cgroup=../{box.name}-next", box.name, "true", check=False)
    assert "outside the container's" in done.stderr


def test_relative_paths_mean_what_they_do_to_runc(miraged, site, tmp_path):
    def terminal(config):
        config["process"]["terminal"] = True
        pts = {"destination": "/dev/pts", "type": "devpts", "source": "devpts"}
        config["mounts"].append(pts | {"options": ["newinstance", "ptmxmode=0666"]})

    for runtime in ("runc", site.wrapper(miraged)):
        box = Container(site, runtime=runtime, edit=terminal)
        call = "env", "-C", tmp_path, runtime
        flags = "-d", "--console-socket", "console", "--pid-file", box.name
        with socket.socket(socket.AF_UNIX) as console:
            console.bind(str(box.bundle / "console"))
            console.listen()
            site.run(*call, "run", *flags, "-b", box.bundle, box.name)
            (tmp_path / box.name).unlink()
            site.run(*call, "exec", "-t", *flags, box.name, "true")
            (tmp_path / box.name).unlink()
