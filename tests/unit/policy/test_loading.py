import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from miraged import yamlfile
from miraged.errors import MiragedError
from miraged.policy import loading
from miraged.policy.matching import Matcher
from miraged.policy.model import Policy, ProxyCommand, decode, encode
from tests.support.policies import ask

FULL = """\
version: 1
mode: audit
repositories:
  - {preset: npm, url: "https://NPM.example.test"}
  - preset: pypi
    url: [https://private.example.test/simple/, https://files.example.test/]
    credentials: {scheme: basic, username: ci, file: secrets/índex}
    redirects: &blobs [https://blobs.example.test/]
proxy: {command: [squid, -N], port: 3128}
group: no
allow:
  - url: https://api.example.test/v1/messages
    methods: [post]
    query: [on, 1.10]
    upload: 1.5 MiB
    redirects: *blobs
  - git: https://git.example.test/team/repo.git
  - tunnel: rpc.example.test:443
  - tcp: db.example.test:22
    upload: 16 kB
quiet: ["*.telemetry.example.test"]
hosts:
  db.example.test: ::1
respond: {warning: kill}
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "p.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return loading.load(str(path))

    return load


def test_values_are_read_as_the_schema_means_them(load, tmp_path):
    policy = load(FULL)
    assert policy.group == "no"
    assert policy.proxy == ProxyCommand(command=["squid", "-N"], port=3128)
    assert policy.repositories[0].url == ["https://npm.example.test/"]
    assert [c.file for c in policy.credentials] == [f"{tmp_path}/secrets/índex"]
    api = policy.allow[0]
    assert (api.methods, api.query) == (["POST"], ["on", "1.10"])
    assert api.redirects == ["https://blobs.example.test/"]
    assert [allow.upload for allow in policy.allow] == [3 << 19, 1 << 30, 1 << 30, 16000]
    assert (policy.respond.critical, policy.respond.warning) == ("freeze", "kill")


def test_the_bundles_policy_file_loads_as_the_same_policy(load):
    policy = load(FULL)
    assert load(encode(policy)) == decode(encode(policy)) == policy


@pytest.mark.parametrize(
    "saved",
    [
        FULL.encode("utf-8-sig"),
        FULL.encode("utf-16"),
        FULL.replace("\n", "\r\n"),
        FULL.replace("\n", " \t\n\n"),
        f"# A title\n---\n{FULL}---\n",
        FULL.rstrip(),
    ],
    ids=["bom", "utf-16", "crlf", "blanks", "markers", "no-newline"],
)
def test_how_a_file_was_saved_changes_nothing(load, saved):
    assert encode(load(saved)) == encode(load(FULL))


@pytest.mark.parametrize(
    "text",
    [
        "allow:\nrepositories: ~",
        "allow: []",
        "allow:\n- url: https://ok.test/\n  methods:",
        "repositories:\n- preset: apt\n  url:",
    ],
)
def test_a_list_left_empty_denies_everything(load, text):
    policy = load(f"version: 1\n{text}")
    assert not ask(Matcher(policy), "https://ok.test/").allowed
    assert not any(repository.url for repository in policy.repositories)


URL = "allow:\n- url: https://ok.test/\n  "


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("alow: []", 2, "'alow' is unknown; the nearest is 'allow'"),
        (URL + "method: [GET]", 4, "the nearest is 'methods'"),
        ("allow: []\n\nallow: []", 4, "repeated: it is on line 2"),
        ("mode: Audit", 2, "the nearest is 'audit'"),
        ("mode:", 2, "`mode` needs a value"),
        ("repositories:\n- preset: pip", 3, "the nearest is 'pypi'"),
        ("repositories:\n- apt", 3, "`key: value` pairs"),
        ("repositories:\n- {}", 3, "needs a `preset`, a `url`"),
        ("repositories:\n- {preset: apt, credentials: {file: k}}", 3, "need a `url`"),
        ("repositories:\n- url:\n  - https://ok.test/\n  - ok.test", 5, "starts with http"),
        ("limits: {cpus: 0}", 2, "at least 0.01"),
        ("limits: {memory: 0}", 2, "more than 0"),
        ("limits: {disk: lots}", 2, "is not a size"),
        ("inbound: [0]", 2, "at least 1"),
        ("allow:\n- cidr: 192.0.2.0/24", 3, "list the `ports`"),
        ("allow:\n- {cidr: 192.0.2.1/24, ports: 1}", 3, "host bits"),
        ("allow:\n- {cidr: ok.test, ports: 1}", 3, "not an address"),
        ("allow:\n- {cidr: 127.0.0.0/8, ports: 1}", 3, "loopback"),
        ("allow:\n- {cidr: '::ffff:0:0/96', ports: 1}", 3, "IPv4 as IPv4"),
        ("allow:\n- {cidr: 192.0.2.0/24, ports: 1, upload: 1}", 3, "no `upload`"),
        (URL + "ports: [1]", 4, "takes no `ports`"),
        ("allow:\n  - tcp: db.example.test:5432\n    budget: 1 kB", 4, "takes no `budget`"),
        ("respond: {statistical: stop}", 2, "'stop' is unknown"),
        (URL + "tcp: ok.test:1", 3, "exactly one of"),
        (URL + "methods: GET, POST", 4, "is not a method"),
        (URL + "methods: [TRACE]", 4, "never forwarded"),
        (URL + "query: [a=1]", 4, "is not a query key"),
        (URL + "upload: 5 Mb", 4, "is not a size"),
        (URL + "upload: 1,000", 4, "is not a size"),
        (URL + "upload: 99999999999 TiB", 4, "at most"),
        (URL + "credentials: {header: x}", 4, "lacks `file`"),
        (URL + "credentials: {file: k, header: Host}", 4, "writes host itself"),
        (URL + "credentials: {file: k, scheme: basic}", 4, "go together"),
        ("allow:\n- url: http://ok.test/\n  credentials: {file: k}", 4, "in the clear"),
        ("allow:\n- url: https://*.ok.test/\n  credentials: {file: k}", 4, "choose who gets"),
        ("allow:\n- url: https://a:b@ok.test/", 3, "user name or a password"),
        ("allow:\n- url: https://ok.test/?a=1", 3, "takes no query"),
        ("allow:\n- url: https://ok.test/*", 3, "end it with /"),
        ("allow:\n- url: https://*.com/", 3, "anyone can register"),
        ("allow:\n- url: https://*.co.uk/", 3, "anyone can register"),
        ("allow:\n- url: https://*.github.io/", 3, "anyone can register"),
        ("allow:\n- url: https://a*.ok.test/", 3, "neither an address nor a name"),
        ("allow:\n- url: http://localhost:8000/", 3, "the sandbox itself"),
        ("allow:\n- tcp: 0x7f.1:22", 3, "the sandbox itself"),
        ("allow:\n- tcp: 198.18.0.1:53", 3, "miraged's links"),
        ("allow:\n- tcp: ok.test", 3, ":PORT"),
        ("allow:\n- tunnel: 192.0.2.1:443", 3, "no server name"),
        ("allow:\n- tcp: ok.test:1\n  methods: []", 4, "takes no `methods`"),
        (URL + "\n- tunnel: ok.test:443", 5, "keep one kind"),
        ("hosts:\n  a.test: 10.0.0.1\n  A.test.: 10.0.0.2", 4, "pinned twice"),
        ("hosts:\n  a.test: b.test", 3, "not an address"),
        ("hosts:\n  a.test: 010.0.0.1", 3, "not an address"),
        ("hosts:\n  a.test: 10.0.0.1/8", 3, "host bits"),
        ("proxy: squid", 2, "'squid' is unknown"),
        ("proxy: {command: squid -N, port: 1}", 2, "as a list"),
        ("proxy: {command: [squid], port: 010}", 2, "not a plain whole number"),
        ("proxy: {command: [squid], port: 65536}", 2, "at most 65535"),
        ("proxy: none\ngroup: a", 3, "has none"),
        ("group: ../a", 2, "not a name"),
        ("quiet:\n- *.ok.test", 3, "in quotes"),
        ("group: !!python/name:os.system a", 2, "tags are not read"),
        ("allow:\n\t- tcp: ok.test:1", 3, "not tabs"),
        ("quiet: [a.test\nmode: audit", 3, "starts on line 2"),
        ("---\nmode: audit", 3, "a second document"),
        ("mode:\xa0audit\ngroup: a", 2, "no-break space"),
        ("```", 2, "in '```'"),
        ("limits: {cpus: 1e999}", 2, "not a plain number"),
        ("quiet: &a [*a]", 2, "no &a comes before"),
        ("\n# \0", 3, "UTF-8"),
    ],
)
def test_an_error_gives_the_line_and_the_cause(load, text, line, words):
    with pytest.raises(MiragedError, match=rf"p\.yaml:{line}: .*{re.escape(words)}"):
        load(f"version: 1\n{text}\n")


def test_limits_and_a_containers_rules_are_read_into_normal_form(load):
    policy = load(
        "version: 1\nlimits: {memory: 8 GiB, cpus: 15E-1}\ninbound: [9, 8, 9]\n"
        "allow:\n- {cidr: 192.0.2.7, ports: [2, 1]}\n- {cidr: '2001:DB8::/32', ports: 3}\n"
    )
    assert (policy.limits.memory, policy.limits.cpus, policy.limits.pids) == (8 << 30, 1.5, None)
    assert policy.inbound == [8, 9]
    assert policy.direct == [("192.0.2.7/32", 1), ("192.0.2.7/32", 2), ("2001:db8::/32", 3)]
    assert policy.endpoints() == []


@pytest.mark.parametrize(("text", "words"), [("", "`version: 1`"), ("version: 2", "only choice")])
def test_the_version_must_be_stated(load, text, words):
    with pytest.raises(MiragedError, match=words):
        load(text)


def test_an_error_quotes_only_the_ends_of_a_long_value(load):
    with pytest.raises(MiragedError, match=r"`mode`: 'a{,500} \.\.\. a{,500}' is unknown"):
        load("version: 1\nmode: " + "a" * 100_000)


def test_a_pin_lets_credentials_use_plain_http(load):
    text = "allow:\n- url: http://ok.test/\n  credentials: {file: /k}\nhosts: {ok.test: 10.0.0.1}"
    assert load(f"version: 1\n{text}").credentials[0].file == "/k"


def test_a_file_may_reach_the_size_limit_and_no_more(load):
    largest = "version: 1\n".ljust(yamlfile.MAX_BYTES, "#")
    assert load(largest) == Policy(version=1)
    with pytest.raises(MiragedError, match="over the limit"):
        load(largest + "#")


def test_deep_nesting_and_alias_bombs_are_refused(load):
    with pytest.raises(MiragedError, match="nest"):
        load("[" * 1_000_000)
    doubling = "".join(f"k{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    with pytest.raises(MiragedError, match="over 200000 values"):
        load(f"k0: &a0 x\n{doubling}")


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(
            st.integers(0, len(FULL)),
            st.integers(0, 12),
            st.sampled_from([*"[]{}:,-*&!?|>#'\"\n ", "", "~", '"\\ud800"', "? [a]", "<<: "]),
        ),
        min_size=1,
        max_size=3,
    )
)
def test_a_damaged_file_loads_or_gets_the_one_error(tmp_path_factory, edits):
    text = FULL
    for start, length, new in edits:
        text = text[:start] + new + text[start + length :]
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_text(text)
    try:
        policy = loading.read(str(path))
    except MiragedError as error:
        assert re.match(r".*damaged\.yaml:\d+: ", str(error))
    else:
        path.write_bytes(encode(policy))
        assert loading.read(str(path)) == policy


@pytest.mark.parametrize(
    "sections",
    [
        '"limits": {"pids": 0}',
        '"allow": [{"url": "https://*.com/"}]',
        '"repositories": [{"preset": "apt"}]',
        '"allow": [{"url": "https://ok.test/", "credentials": {"file": "k"}}]',
    ],
)
def test_the_daemon_checks_a_policy_again(sections):
    with pytest.raises(MiragedError, match="invalid"):
        decode(f'{{"version": 1, {sections}}}'.encode())


@pytest.mark.parametrize("name", loading.shipped_names())
def test_shipped_policies_are_valid(name):
    assert loading.read(name).version == 1


def test_a_file_left_in_the_current_folder_cannot_stand_in_for_a_shipped_policy(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "no-network").write_text("version: 1\nmode: audit")
    assert loading.load("no-network") == loading.load(None)
    assert loading.load("./no-network").mode == "audit"
    with pytest.raises(MiragedError, match=r"neither a file nor one of apt, .*pypi"):
        loading.load("pip")
