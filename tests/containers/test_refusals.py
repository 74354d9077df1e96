"""What cannot be contained is refused, with the cause, and other people's programs are kept."""

import ctypes
import json
import os
import re
import socket
import struct
import subprocess
from types import SimpleNamespace

import pytest
from pyroute2 import IPRoute

from miraged.kernel import libbpf, linux, tc, visit
from miraged.paths import CACHE_DIR
from tests.support.containers import FAR, Container, hooks_on, ip, mount
from tests.support.instance import select, until

ALLOW_OVERRIDE = 1
CONNECT4, SOCK_ADDR, SCHED_CLS = 10, 18, 3
TCX_INGRESS, TCX_EGRESS = 46, 47
HAS_TCX = [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]] >= [6, 6]


def refused(miraged, box, policy=None):
    before = box.state(), miraged.ps().keys() & {box.name}
    done = box.attach(miraged, policy, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert (box.state(), miraged.ps().keys() & {box.name}) == before
    return done.stderr


def their_program(kind, verdict, attach_type=0):
    code = struct.pack("BBhi", 0xB7, 0, 0, verdict) + struct.pack("BBhi", 0x95, 0, 0, 0)
    options = ctypes.create_string_buffer(struct.pack("NiI", 16, 0, attach_type))
    return libbpf.call("bpf_prog_load", kind, b"theirs", b"GPL", code, ctypes.c_size_t(2), options)


def attach_theirs(box, flags):
    program, cgroup = their_program(SOCK_ADDR, 1, CONNECT4), os.open(box.cgroup, os.O_RDONLY)
    libbpf.call("bpf_prog_attach", program, cgroup, CONNECT4, flags)
    os.close(cgroup)
    return libbpf.program_id(program)


def test_the_hosts_network_namespace(miraged, site):
    box = site.start(edit=lambda config: config["linux"]["namespaces"].pop())
    assert "host's network namespace" in refused(miraged, box)


def test_a_network_namespace_that_another_container_has_joined(miraged, site):
    box = site.start()
    path = f"/proc/{box.pid}/ns/net"
    other = site.start(edit=lambda config: config["linux"]["namespaces"][-1].update(path=path))
    assert f"namespace is shared with process {other.pid}" in refused(miraged, box)


def test_a_cgroup_that_holds_another_process(miraged, site):
    box = site.start()
    argv = [*site.joining(box.cgroup), "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert f"is shared: process {other.pid}" in refused(miraged, box)


@pytest.mark.parametrize("capability", ["CAP_SYS_ADMIN", "CAP_NET_ADMIN", "CAP_DAC_READ_SEARCH"])
def test_a_capability_that_undoes_containment(miraged, site, capability):
    assert capability in refused(miraged, site.start(capabilities=[capability]))


def test_tracing_is_refused_only_among_the_hosts_processes(miraged, site):
    def shared(config):
        config["linux"]["namespaces"].remove({"type": "pid"})

    site.start(capabilities=["CAP_SYS_PTRACE"]).attach(miraged)
    site.start(edit=shared).attach(miraged)
    box = site.start(capabilities=["CAP_SYS_PTRACE"], edit=shared)
    assert "CAP_SYS_PTRACE" in refused(miraged, box)


@pytest.mark.parametrize("way", [TCX_INGRESS, TCX_EGRESS])
def test_a_tcx_program_is_refused_and_one_that_comes_later_freezes(miraged, site, way):
    def take_first(box):
        program, link = their_program(SCHED_CLS, 0), socket.if_nametoindex(box.link)
        libbpf.call("bpf_prog_attach", program, link, way, 0)

    early, late = site.start(), site.start()
    if not HAS_TCX:
        with pytest.raises(OSError, match="Invalid argument"):
            take_first(early)
        return
    take_first(early)
    assert "tcx program" in refused(miraged, early)
    # While its addresses settle, each change has the link surveyed again.
    until(lambda: b"tentative" not in subprocess.check_output([*late.enter, "ip", "address"]))
    late.attach(miraged)
    take_first(late)
    until(lambda: miraged.ps()[late.name]["state"] == "frozen")
    alert = select(miraged.events(late.name), "alert", rule="hook.missing")[0]
    assert f"tcx program runs first on {late.link}" in alert["figures"]["hooks"]
    miraged.cli("kill", late.name, check=True)


def test_a_wider_cgroup_tree_even_if_it_is_read_only(miraged, site):
    assert "is shared" in refused(miraged, site.start(mounts=[mount("/sys/fs/cgroup", "/x", "ro")]))


def test_a_program_above_that_ours_would_override(miraged, site):
    box = site.start(parent="overridable")
    attach_theirs(SimpleNamespace(cgroup=box.cgroup.parent), ALLOW_OVERRIDE)
    assert "BPF_F_ALLOW_MULTI" in refused(miraged, box)


def test_a_secret_that_a_chroot_hides_from_view(miraged, site, tmp_path):
    (tmp_path / "key").write_text("secret")
    rule = {"url": "https://a.example.test/", "credentials": {"file": str(tmp_path / "key")}}
    hide = ["python3", "-c", "import os, time; os.chroot('/usr'); time.sleep(99)"]
    box = site.start(mounts=[mount(tmp_path, "/x")], command=hide, capabilities=["CAP_SYS_CHROOT"])
    until(lambda: os.path.exists(f"/proc/{box.pid}/root/share"))
    assert "holds the secret" in refused(miraged, box, {"allow": [rule]})


def test_links_that_cannot_be_filtered(miraged, site):
    box = site.start()
    ip(f"link add vlan link bridge0 netns {box.pid} type macvlan")
    ip("link set vlan up", *box.enter)
    assert "the link vlan is a macvlan, not a veth" in refused(miraged, box)
    ip("link del vlan; link add one up type veth peer two", *box.enter)
    assert "other end is not in the daemon's" in refused(miraged, box)
    ip("link del one", *box.enter)
    subprocess.run(["tc", "qdisc", "add", "dev", box.link, "ingress"], check=True)
    assert "has an ingress qdisc" in refused(miraged, box)


def test_a_filter_that_would_have_to_run_first(miraged, site):
    box = site.start()
    script = (
        f"qdisc add dev {box.link} clsact\nfilter add dev {box.link} egress prio 1 u32 match u8 0 0"
    )
    subprocess.run(["tc", "-b", "-"], input=script, text=True, check=True)
    assert "cannot put a filter first" in refused(miraged, box)


def test_a_socket_of_the_hosts_that_was_passed_in(miraged, site):
    box = Container(site)
    with socket.create_server(("127.0.0.1", 0)) as passed:
        box.runc("run", "-d", "-b", box.bundle, box.name, stdin=passed)
    pid = json.loads(box.runc("state", box.name).stdout)["pid"]
    assert "holds a socket of the host's network" in miraged.cli("attach", "--pid", pid).stderr


@pytest.mark.parametrize("whole_folder", [False, True])
def test_a_mounted_runtime_socket(miraged, site, tmp_path, whole_folder):
    with socket.socket(socket.AF_UNIX) as engine:
        engine.bind(f"/proc/self/fd/{os.open(tmp_path, os.O_PATH)}/docker.sock")
        box = site.start(mounts=[mount(tmp_path / ("" if whole_folder else "docker.sock"), "/x")])
        assert "a runtime's socket is mounted at /x" in refused(miraged, box)


def test_a_writable_mount_of_the_compiled_programs(miraged, site):
    host_run = site.folder / "run"  # The site's own /run hides the host's.
    host_run.mkdir()
    with open(f"/proc/{site.enter[-1]}/ns/mnt") as namespace:
        tree = linux.clone_mount(str(CACHE_DIR))
        visit.among_mounts(namespace.fileno(), lambda: linux.attach_mount(tree, str(host_run)))
    box = site.start(mounts=[mount(host_run, "/x", "rw")])
    assert "holds code for the kernel" in refused(miraged, box)


def test_mounts_that_hold_the_signing_key_or_a_secret(miraged, site, tmp_path):
    box = site.start(mounts=[mount(miraged.folder, "/x", "ro")])
    assert "holds the signing key" in refused(miraged, box)
    (tmp_path / "key").write_text("secret")
    rule = {"url": "https://a.example.test/", "credentials": {"file": str(tmp_path / "key")}}
    box = site.start(mounts=[mount(tmp_path, "/x")])
    assert "holds the secret" in refused(miraged, box, {"allow": [rule]})


def test_a_process_that_has_ended(miraged):
    with subprocess.Popen(["true"]) as gone:
        os.waitid(os.P_PID, gone.pid, os.WEXITED | os.WNOWAIT)
        assert "has ended" in miraged.cli("attach", "--pid", gone.pid).stderr
    for pid in (gone.pid, 0, -1, 1 << 40):
        assert f"there is no process {pid}" in miraged.cli("attach", f"--pid={pid}").stderr


def test_what_is_attached_already_and_what_cannot_be_honoured(miraged, instance, site):
    box = site.start()
    assert "cannot enforce `limits`" in refused(miraged, box, {"limits": {"pids": 9}})
    box.attach(miraged)
    assert f"already attached, as {box.name}" in refused(miraged, box)
    assert f"the miraged on {miraged.state} already has" in refused(instance.start(), box)
    assert "are for attached containers" in miraged.run("true", policy={"inbound": [80]}).stderr
    miraged.create("built")
    assert "cannot be detached" in miraged.cli("detach", "built").stderr


def test_a_program_that_allows_no_other_is_left_alone_and_the_attempt_undone(miraged, site, canary):
    box = site.start()
    attach_theirs(box, 0)
    assert "BPF_F_ALLOW_MULTI" in refused(miraged, box)
    assert box.call(FAR[4], canary.port) == "hello"


def test_other_peoples_programs_stay_and_cannot_let_a_frame_by(miraged, site, canary):
    box, to = site.start(), (FAR[4], canary.port)
    theirs = attach_theirs(box, 2)
    with IPRoute() as host:
        index = socket.if_nametoindex(box.link)
        host.tc("add", "clsact", index)
        host.tc("add-filter", "bpf", index, ":1", fd=their_program(SCHED_CLS, 0), name="theirs",
                parent=tc.INGRESS, prio=1, direct_action=True)  # fmt: skip
    talker = box.spawn(
        f"s = socket(type=SOCK_DGRAM); s.connect({to}); print(); input(); s.send(b'x')"
    )
    talker.stdout.readline()
    before = box.state()
    box.attach(miraged)
    assert any(theirs in ids and len(ids) == 2 for ids in hooks_on(box.cgroup))
    talker.communicate("\n")
    assert canary.datagrams() == []
    miraged.cli("detach", box.name, check=True)
    assert box.state() == before


def test_a_filter_in_another_chain_is_not_taken_to_run_first(miraged, site):
    box = site.start()
    script = f"""qdisc add dev {box.link} clsact
        filter add dev {box.link} ingress chain 1 prio 1 u32 match u8 0 0"""
    subprocess.run(["tc", "-b", "-"], input=script, text=True, check=True)
    box.attach(miraged)
    subprocess.run(["tc", "filter", "del", "dev", box.link, "egress"], check=True)
    [alert, *_] = until(lambda: select(miraged.events(box.name), "alert", rule="hook.missing"))
    assert alert["figures"]["hooks"] == f"tc filter miraged_receive on {box.link}"
    miraged.cli("kill", box.name, check=True)


@pytest.mark.parametrize("count", [200, 201])
def test_the_start_record_lists_a_containers_first_200_mounts(miraged, site, tmp_path, count):
    # Its root, /dev and /usr are three more.
    box = site.start(mounts=[mount(tmp_path, f"/m{number}") for number in range(count - 3)])
    box.attach(miraged)
    targets = [each["target"] for each in miraged.events(box.name)[0]["mounts"]]
    assert (len(targets), f"/m{count - 4}" in targets) == (200, count == 200)
