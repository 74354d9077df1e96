import pytest

from miraged.policy.review import warnings
from tests.support import evidence
from tests.support.policies import policy


def miraged(*arguments, **options):
    return evidence.miraged("policy", *arguments, text=True, **options)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "p.yaml"
    path.write_text(
        "version: 1\nrepositories:\n- {preset: apt, url: 'http://m.test/debian'}\n"
        "allow:\n- tcp: db.test:5432\n- url: https://api.test/v1\n  credentials: {file: key}\n"
    )
    return path


def test_check_lists_the_rules_and_warns_of_a_missing_secret(file):
    result = miraged("check", file)
    assert result.returncode == 0
    assert "apt http://m.test/debian/\n" in result.stdout
    assert f"warning: {file.parent}/key: No such file" in result.stderr
    (file.parent / "key").write_text("secret\n")
    assert miraged("check", file).stderr == ""


def test_check_exits_2_with_one_line_for_an_invalid_policy(file):
    file.write_text('version: 1\n"alow\\e[2J": []\n')
    result = miraged("check", file)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith(f"miraged: {file}:2: ") and result.stderr[:-1].isprintable()


def test_check_tells_a_missing_client_from_an_invalid_policy(tmp_path):
    result = miraged("check", "npm", env={"PATH": str(tmp_path)})
    assert result.returncode == 0 and "cannot find this host's npm mirror" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "verdict", "words"),
    [
        ("http://M.test/debian/pool/a.deb", "allow", "apt http://m.test/debian/\nroute: through"),
        ("db.test:5432", "allow", "rule: tcp db.test:5432"),
        ("https://api.test/v1 --method post", "deny", "methods: [POST]"),
        ("http://m.test/debian/%2e%2e/a.deb", "deny", "bad_path"),
        ("http://0xa9fea9fe/", "deny", "private_address"),
    ],
)
def test_explain_says_which_rule_decides(file, arguments, verdict, words):
    result = miraged("explain", file, *arguments.split())
    assert (result.returncode, result.stdout.split()[0]) == (0, verdict)
    assert words in result.stdout


def test_explain_and_learn_refuse_what_they_cannot_read(file):
    for result in (miraged("explain", file, "m.test"), miraged("learn", file.parent)):
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_learn_believes_only_a_bundle_that_verifies(tmp_path):
    bundle = evidence.Host(tmp_path).bundle(evidence.denial(verdict="would_deny"), mode="audit")
    assert "url: http://other.example.test/0\n" in miraged("learn", bundle).stdout
    events = bundle / "events.jsonl"
    events.write_bytes(events.read_bytes().replace(b"other.", b"evil1."))
    result = miraged("learn", bundle)
    assert (result.returncode, result.stdout) == (2, "")


WRITE = {"url": "https://a.test/", "methods": ["POST"]}


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"mode": "audit"}, "audit mode"),
        ({"allow": [{"url": "https://*.quad9.net/"}]}, "dns.quad9.net is allowed"),
        ({"allow": [{"url": "https://a.test/dns-query"}]}, "DNS over HTTPS"),
        ({"allow": [{"tunnel": "a.test:853"}]}, "DNS port"),
        ({"allow": [{"url": "https://a.test/", "methods": []}]}, "allows nothing"),
        ({"allow": [WRITE, WRITE]}, "written 2 times"),
        ({"allow": [WRITE, {"git": "https://a.test/r.git"}]}, "allows a push"),
        ({"allow": [WRITE], "repositories": [{"url": ["https://a.test/r/"]}]}, "write to the"),
        ({"hosts": {"a.test": "169.254.169.254"}}, "metadata service"),
    ],
)
def test_a_risky_policy_gets_one_warning(sections, words):
    (warning,) = warnings(policy(**sections))
    assert words in warning
