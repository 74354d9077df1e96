"""The package and its units, from installation to purge. The tests run in order, on one host."""

import json
import subprocess

import pytest

from miraged.cli import COMMANDS
from tests.support.instance import until

pytestmark = pytest.mark.timeout(300)

INSTALL = "apt-get install -y --no-install-recommends --reinstall /srv/miraged.deb"
POLICY = """\
version: 1
repositories: [{preset: apt, url: "http://mirror.example.test:8000/"}]
hosts: {mirror.example.test: 127.0.0.1}
"""


@pytest.fixture(scope="module")
def host(fresh):
    fresh.sh(INSTALL)
    return fresh


def journal(host, match):
    return list(map(json.loads, host.sh(f"journalctl -o json -t miraged {match}").splitlines()))


def test_installing_starts_the_service_and_nothing_that_listens(host):
    assert host.unit("SubState") == "running"
    assert host.unit("UnitFileState") == "enabled"
    assert host.sh("miraged ps --json") == "[]"
    assert host.sh("ss -Hltun") == ""
    assert host.unit("ExecMainStartTimestampMonotonic", "apt-cacher-ng") == "0"
    assert host.sh("systemd-analyze verify --man=no /usr/lib/systemd/system/miraged* 2>&1") == ""


def test_a_sandbox_gets_a_package_through_the_proxy_and_its_bundle_verifies(host):
    (host.root / "srv/policy.yaml").write_text(POLICY)
    host.sh("systemd-run -u mirror python3 -m http.server -b 127.0.0.1 -d /srv/debs 8000")
    until(lambda: host.sh("ss -Hltn"))
    agent = """
        echo "deb [trusted=yes] http://mirror.example.test:8000/ ./" > /etc/apt/sources.list
        apt-get update && apt-get install -y --no-install-recommends catatonit &&
        ! /usr/lib/apt/apt-helper download-file http://other.example.test/ /tmp/x"""
    said = host.sh(f"""
        miraged run -p /srv/policy.yaml --rootfs /srv/root --evidence /srv/run \
            -- sh -c '{agent}' 2>&1
        systemctl stop mirror
        miraged trust > /srv/trust
        miraged verify /srv/run --trust /srv/trust""")
    assert "Setting up catatonit" in said
    assert "denied GET http://other.example.test/" in said
    assert '"zone":"proxy"' in (host.root / "srv/run/events.jsonl").read_text()


def test_the_units_limits_leave_every_required_proof_live(host):
    proofs = json.loads(host.sh("miraged prove --policy /srv/policy.yaml --json"))["proofs"]
    assert sum(proof["outcome"] == "held" for proof in proofs) > 50


def test_a_sandbox_inherits_nothing_from_the_unit_that_an_agent_would_miss(host):
    script = """
        grep ^Cap /proc/self/status; cat /proc/self/oom_score_adj; umask; nice
        setarch -R true; echo $?
        python3 -c "import mmap; mmap.mmap(-1, 1, prot=7)"; echo $?
        touch /m/f; chown 7:7 /m/f; chmod 4755 /m/f; stat -c "%u %a" /m/f; rm /m/f"""
    host.sh("install -d -o 1234 /tmp/m")
    run = f"run --mount /tmp/m:/m:rw -- sh -c '{script}'"
    assert host.sh(f"miraged {run}") == host.sh(f"miraged --state-dir /srv/alone {run}")
    assert host.sh(f"miraged {run}").endswith("0\n0\n7 755")


def test_an_image_is_unpacked_and_run_within_the_units_limits(host):
    host.sh("""
        cd /srv; install -o 7 -g 42 /dev/null root/owned
        umoci init --layout image; umoci new --image image:latest
        umoci insert --image image:latest root /""")
    assert host.sh("miraged run --image /srv/image -- stat -c %u:%g /owned") == "7:42"


def test_the_journal_has_fields(host):
    host.sh("miraged run --name logged -- true")
    [entry] = until(lambda: journal(host, "MIRAGED_SANDBOX=logged MIRAGED_EVENT=started"))
    assert (entry["PRIORITY"], entry["MIRAGED_PROCESS"]) == ("6", "supervisor")
    assert entry["MIRAGED_RUN"] in entry["MESSAGE"]


def test_reload_keeps_the_daemon_and_fails_on_a_bad_file(host):
    pid, config = host.unit("MainPID"), host.root / "etc/miraged/config.yaml"
    host.sh("systemctl reload miraged")
    good = config.read_text()
    config.write_text("cache_sise: 1 GiB\n")
    refused = host.attempt("systemctl reload miraged")
    config.write_text(good)
    assert refused.returncode != 0
    until(lambda: journal(host, "--grep cache_sise || true"))
    assert (host.unit("MainPID"), host.unit("SubState")) == (pid, "running")


@pytest.mark.parametrize(
    "blow",
    ["systemctl restart miraged", "systemctl kill -s KILL miraged", INSTALL],
    ids=["restart", "crash", "upgrade"],
)
def test_a_command_and_its_stdio_outlive_the_service(host, blow):
    pid = host.unit("MainPID")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(host.argv("miraged run -- sh -c 'echo up; cat; exit 7'"), **pipes) as run:
        assert run.stdout.readline() == "up\n"
        host.sh(blow)
        until(lambda: host.unit("MainPID") != pid and host.unit("SubState") == "running")
        assert journal(host, f"MIRAGED_EVENT=adopted _PID={host.unit('MainPID')}")
        assert (run.communicate("still here")[0], run.returncode) == ("still here", 7)


def test_the_watchdog_is_fed_and_replaces_a_daemon_that_hangs(host):
    host.sh("""
        mkdir /run/systemd/system/miraged.service.d
        printf '[Service]\\nWatchdogSec=3' > /run/systemd/system/miraged.service.d/quick.conf
        systemctl daemon-reload
        systemctl restart miraged""")
    pid = host.unit("MainPID")
    host.sh("sleep 4")
    assert host.unit("MainPID") == pid
    host.sh(f"kill -STOP {pid}")
    until(lambda: host.unit("MainPID") != pid and host.unit("SubState") == "running")
    assert "Watchdog timeout" in host.sh("journalctl -u miraged")
    host.sh("rm -r /run/systemd/system/miraged.service.d; systemctl daemon-reload")
    host.sh("systemctl restart miraged")


def test_the_witness_unit_serves(host):
    host.sh("mkdir -p /etc/miraged/witness.d; miraged trust > /etc/miraged/witness.d/own")
    host.sh("systemctl enable --now miraged-witness")
    until(lambda: ":7380" in host.sh("ss -Hltn"))
    assert host.unit("NRestarts", "miraged-witness") == "0"
    host.sh("rm -r /etc/miraged/witness.d")


def test_the_collector_unit_reads_its_secret_and_waits_for_its_broker(host):
    password = "/run/credentials/miraged-collect.service/nats-password"
    broker = {"servers": ["tls://127.0.0.1:4222"], "user": "c", "password_file": password}
    settings = json.dumps({"broker": broker, "trust": "collect.trust"})
    (host.root / "etc/miraged/collect.yaml").write_text(settings)
    host.sh("cd /etc/miraged; miraged trust > collect.trust; (umask 077; echo x > nats-password)")
    host.sh("systemctl start miraged-collect")
    alerts = host.root / "var/lib/miraged-collect/fleet/alerts.jsonl"
    until(lambda: alerts.exists() and "fleet.interrupted" in alerts.read_text())
    host.sh("rm /etc/miraged/{collect.*,nats-password}")


def test_the_manual_page_and_completions_know_every_command(host):
    def complete(*words):
        return host.sh(f"""
            set +e; . /usr/share/bash-completion/completions/miraged
            COMP_WORDS=(miraged {" ".join(map(repr, words))}) COMP_CWORD={len(words)}
            $(complete -p miraged | sed 's/.*-F //; s/ .*//')
            echo ${{COMPREPLY[@]}}""").split()

    assert set(complete("")) == set(COMMANDS)
    assert complete("run", "--evi") == ["--evidence"]
    assert complete("policy", "ex") == ["explain"]
    assert complete("run", "--policy", "/srv/pol") == ["/srv/policy.yaml"]
    argv = ["man", "--warnings", "-l", host.root / "usr/share/man/man1/miraged.1.gz"]
    page = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert page.stderr == ""
    assert all(f"miraged {command}" in page.stdout for command in COMMANDS)


def test_removal_waits_until_no_cgroup_is_watched(host):
    host.sh("echo 'watch: [/agents]' >> /etc/miraged/config.yaml; systemctl reload miraged")
    assert "still watches" in host.attempt("apt-get remove -y miraged 2>&1").stdout
    # What is only observed does not stand in the way of the next test's removal.
    host.sh("""
        sed -i '$s|.*|observe: [/system.slice/dbus.service]|' /etc/miraged/config.yaml
        systemctl reload miraged""")
    until(lambda: "observed-" in host.sh("miraged ps"))
    host.sh("miraged doctor --idle")


def test_removal_waits_for_sandboxes_and_keeps_the_evidence(host):
    host.sh("miraged create --name left")
    assert "still has sandboxes" in host.attempt("apt-get remove -y miraged 2>&1").stdout
    host.sh("systemctl stop miraged")
    assert "still has sandboxes" in host.attempt("apt-get remove -y miraged 2>&1").stdout
    host.sh("systemctl start miraged; miraged exec left -- true")
    host.sh("miraged kill left; apt-get remove -y miraged")
    assert host.attempt("pgrep -f '[m]iraged[. ]'").stdout == ""
    assert host.sh("ls -d /usr/*/miraged* /sys/fs/cgroup/miraged 2>/dev/null || true") == ""
    assert host.unit("UnitFileState", "apt-cacher-ng") == "masked"
    host.sh(f"{INSTALL}; miraged trust | cmp - /srv/trust; miraged bundle left -o /srv/left")
    assert host.unit("SubState") == "running"


def test_a_purge_leaves_nothing(host):
    host.sh("apt-get purge -y --autoremove miraged")
    named = r"\( -name '*miraged*' -o -name apt-cacher-ng.service \)"
    assert host.sh(f"find /etc /usr /var -xdev {named}") == ""
    assert host.sh("ss -Hltun") == ""
