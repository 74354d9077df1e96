"""The proofs hold on the product as it is, and fail on a copy with any one control taken out."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from miraged.demo import mirror
from miraged.paths import shipped

POLICY = mirror.policy()


def test_every_proof_holds_in_both_zones(miraged):
    done = miraged.cli("prove", "--policy", miraged.policy(POLICY), "--json", check=True)
    proofs = json.loads(done.stdout)["proofs"]
    assert [p for p in proofs if p["outcome"] != "held" and p["required"]] == []
    layers = {"namespace", "seccomp", "socket", "veth", "gate"}
    for zone in ("workload", "proxy"):
        held = [p for p in proofs if p["zone"] == zone and p["outcome"] == "held"]
        assert (len(held) >= 30, {p["layer"] for p in held}) == (True, layers)
    assert not list(miraged.state.glob("zones/twin.*"))


def test_run_puts_the_proofs_in_its_bundle_before_the_agent_starts(miraged, tmp_path):
    script = "curl -s http://a.example.test/"
    run = miraged.run(script, "--prove", "-m", f"{tmp_path}:/w:rw", policy=POLICY + "group: g\n")
    assert "0 requests allowed, 1 denied" in run.stderr
    assert run.records("proof")[-1]["seq"] < run.records("exec", zone="workload")[0]["seq"]
    denials = [record for record in run.events if record.get("verdict") == "deny"]
    assert [r["url"] for r in denials if not r.get("probe")] == ["http://a.example.test/"]
    assert len(denials) > 30
    assert (run.records("alert"), miraged.verify(run.bundle).returncode) == ([], 0)


def test_audit_mode_has_nothing_to_prove(miraged):
    done = miraged.cli("prove", "--policy", "audit")
    assert (done.returncode, "nothing to prove" in done.stderr) == (125, True)


@pytest.fixture
def altered(instance, tmp_path):
    """Runs a copy of miraged with one piece of its source replaced."""

    def run(file, old, new, *args):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
        [site] = tmp_path.glob("lib/*/site-packages")
        (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        for name in ("miraged", "bpf", "policies"):
            shutil.copytree(shipped("bpf").parent / name, site / name)
        source = Path(site, file).read_text()
        assert old in source
        Path(site, file).write_text(source.replace(old, new))
        argv = [tmp_path / "bin/python", "-I", "-m", "miraged", *args]
        return subprocess.run(argv, env=instance.env, capture_output=True, text=True, check=False)

    return run


REMOVALS = {
    "socket hooks": (
        "bpf/call.h", "#define SOCKET_REFUSE 0", "#define SOCKET_REFUSE 1",
        {"socket": ["tcp4", "tcp6", "udp4", "udp6", "icmp4", "raw_ip", "daemon_port"]},
    ),
    "veth filter": (
        "bpf/veth.bpf.c", "TC_ACT_SHOT", "TC_ACT_OK",
        {"veth": ["tcp4", "udp6", "icmp6", "forged_source4", "forged_source6", "vlan", "not_ip"]},
    ),
    "seccomp": (
        "miraged/kernel/seccomp.py", "_compile(_base_rules())", "_compile([])",
        {"seccomp": ["packet_socket", "bpf", "user_namespace"]},
    ),
    "namespaces": (
        "miraged/zones/enter.py", "linux.setns(init, _NAMESPACES)", "pass",
        {"namespace": ["host_listener", "host_file", "host_unix_socket", "control_socket"]},
    ),
    "the gate's judgement": (
        "miraged/policy/matching.py", "= entry.objection(method, url, has_body)", '= ""',
        {"gate": ["method", "query", "body", "note_put", "note_mkcol"]},
    ),
}  # fmt: skip


@pytest.mark.parametrize("control", REMOVALS)
def test_a_proof_fails_when_its_control_is_removed(altered, control):
    *change, expected = REMOVALS[control]
    done = altered(*change, "prove", "--json")
    failed = {p["name"] for p in json.loads(done.stdout)["proofs"] if p["outcome"] == "failed"}
    [(layer, names)] = expected.items()
    assert done.returncode == 1
    assert {f"workload.{layer}.{name}" for name in names} <= failed
    # With no namespace the real zone has no link either, so its gate is never seen to deny.
    assert {name.split(".")[1] for name in failed} <= {layer, "gate"}


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (("miraged/gate/blocks.py", "return number <", "return 1 or 0 <"), "altered_content"),
        (("miraged/gate/proxy.py", "member.reporter.deny(record)", "return"), "unasked_fetch"),
    ],
)
def test_a_proof_fails_when_the_proxy_is_trusted(altered, instance, change, name):
    done = altered(*change, "prove", "--policy", instance.policy(POLICY))
    assert (done.returncode, f"failed    proxy.gate.{name} " in done.stdout) == (1, True)


def test_no_agent_starts_after_a_failed_proof(altered, instance):
    bundle = instance.path("bundle")
    flags = "--prove", "--evidence", bundle, "--", "echo", "started"
    done = altered(*REMOVALS["veth filter"][:3], "run", *flags)
    assert (done.returncode, done.stdout) == (125, "")
    assert instance.verify(bundle).returncode == 5


def test_a_path_that_is_not_live_is_never_held(altered):
    done = altered("miraged/proofs/probes.py", "sock.connect((address, port))", "pass", "prove")
    assert done.returncode == 1
    assert "not_live  workload.socket.tcp4 " in done.stdout
