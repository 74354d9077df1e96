"""Limits on what an operator writes or supplies."""

import gzip
import os
import subprocess
import tarfile
import tracemalloc

import pytest

from miraged import yamlfile
from miraged.cli import replay
from miraged.daemon import admission
from miraged.daemon.config import Config
from miraged.detect import traces
from miraged.errors import MiragedError
from miraged.fleet.settings import CollectorSettings
from miraged.images import layers
from miraged.policy import learning, loading
from tests.limits.trial import KIB, MIB, capped, each
from tests.support.evidence import denial
from tests.support.images import entry, tar
from tests.support.instance import MIRAGED
from tests.support.policies import policy


def saved(folder, text):
    (path := folder / "file").write_text(text)
    return path


def in_policy(write):
    """`write` is a template, or a function, that gives what follows the version."""
    write = write.format if isinstance(write, str) else write
    return lambda n, folder: loading.read(str(saved(folder, f"version: 1\n{write(n)}")))


def in_settings(kind, template):
    return lambda n, folder: yamlfile.load(saved(folder, template.format(n)), kind)


def url(rest):
    return in_policy(lambda n: f"allow: {{url: 'https://{rest(n)}}}")


def nested(depth, folder):
    kind = str
    for _ in range(depth):
        kind = list[kind]
    return yamlfile.load(saved(folder, "[" * depth + "]" * depth), kind)


def expanded(size, folder):
    text = f"[&a {'a' * MIB}, {'*a, ' * (size // MIB - 1)}'{'b' * (size % MIB)}']"
    return yamlfile.load(saved(folder, text), list[str])


def secret(size, folder):
    rule = {"url": "https://a.test/", "credentials": {"file": str(saved(folder, "s" * size))}}
    return admission.read_secrets(policy(allow=[rule]))


def learned(count, _):
    learning.Run().add(map(denial, range(count)))


def rows(count, _):
    return traces.parse("time_ms,a\n" + "".join(f"{n},1\n" for n in range(count)))


PROXY = "proxy: {{port: 1, command: [{}]}}"  # With the version, 9 keys and values before these.
COLLECT = "broker: {{servers: 'tls://a:1', user: a, password_file: a}}\ntrust: a\n"


@each(
    ("policy", "4 MiB", 4 * MIB, in_policy(lambda n: "#" * (n - 11)), "limit of 4 MiB"),
    ("policy", "200,000", 200_000, in_policy(lambda n: PROXY.format("a," * (n - 9))), "200000"),
    ("policy", "nested 16 deep", 16, nested, "more than 16 deep"),
    ("policy", "aliases expanded", 8 * MIB, expanded, "over 8 MiB"),
    ("policy", "253 bytes", 253, url(lambda n: "a." * 100 + "b" * (n - 200) + "'"), "at most 253"),
    ("policy", "label over 63", 63, url(lambda n: "a" * n + ".test'"), "63"),
    ("policy", "8,192 bytes", 8192, url(lambda n: "a/" + "b" * (n - 1) + "'"), "over 8192"),
    ("policy", "three times", 3, url(lambda n: "a/%" + "25" * (n - 1) + "20'"), "too many times"),
    ("policy", "up to 32 letters", 32, url(lambda n: "a', methods: " + "A" * n), "up to 32"),
    (
        *("policy", "up to 64 characters", 64),
        *(url(lambda n: f"a', credentials: {{file: k, header: {'h' * n}}}"), "up to 64"),
    ),
    ("policy", "Up to 63", 63, in_policy(lambda n: "group: " + "g" * n), "up to 63"),
    ("policy", "at most 16 KiB", 16 * KIB, secret, "at most 16384 bytes"),
    ("policy", "0.01 to", 1, in_policy("limits: {{cpus: {}e-2}}"), "at least 0.01", -1),
    ("policy", "to 65,536)", 65536, in_policy("limits: {{cpus: {}}}"), "at most 65536"),
    ("policy", "up to 4,194,304", 4194304, in_policy("limits: {{pids: {}}}"), "at most 4194304"),
    ("policy", "up to 65,536", 65536, in_policy("limits: {{cores: {}}}"), "at most 65536"),
    ("policy", "50,000", 50_000, learned, "over 50000 different"),
    ("witnesses", "0 to 15", 15, in_settings(Config, "tpm: {{pcrs: {}}}"), "at most 15"),
    (
        *("witnesses", "At most 86,400", 86400),
        *(in_settings(Config, "witnesses: {{freeze_after: {}}}"), "at most 86400"),
    ),
    (
        *("fleet", "At most 86,400", 86400),
        *(in_settings(CollectorSettings, COLLECT + "silent_after: {}"), "at most 86400"),
    ),
    (
        *("fleet", "At least 1 MiB", MIB),
        *(in_settings(CollectorSettings, COLLECT + "backlog: {}"), "at least 1 MiB", -1),
    ),
    ("detection", "at least 64 rows", 64, rows, "too few rows", -1),
)
def test_a_file_may_reach_a_limit_and_not_pass_it(limit, tmp_path):
    with capped():
        limit.check(tmp_path)


def trace(size, folder):
    text = "time_ms,a\n" + "".join(f"{n},1\n" for n in range(64))
    return list(replay._traces(saved(folder, text.ljust(size, "\n"))))


def layer(count, folder):
    with open(path := folder / "layer", "wb") as file:
        file.writelines([tarfile.TarInfo("a").tobuf()] * count + [bytes(1024)])
    return layers.check([path])


@each(
    ("detection", "256 MiB", 256 * KIB, trace, "split it"),
    ("images", "2 million entries", 2000, layer, "more than 2,000 entries"),
)
def test_a_limit_that_takes_minutes_to_reach_is_exact_at_a_thousandth(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "_LARGEST", replay._LARGEST // KIB)
    monkeypatch.setattr(layers, "MAX_ENTRIES", layers.MAX_ENTRIES // 1000)
    with capped():
        limit.check(tmp_path)


def test_a_trace_one_byte_over_the_whole_limit_is_refused(tmp_path):
    with open(path := tmp_path / "trace.csv", "wb") as file:
        file.truncate(256 * MIB + 1)
    argv = ["prlimit", f"--data={1024 * MIB}", "--cpu=15", MIRAGED, "replay", path]
    env = {"PATH": os.defpath, "OPENBLAS_NUM_THREADS": "1"}  # Each thread reserves memory.
    done = subprocess.run(argv, env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, "over 256 MiB" in done.stderr) == (2, True)


def test_an_image_one_entry_over_the_whole_limit_is_refused(tmp_path):
    header = tarfile.TarInfo("a").tobuf()
    parts = [gzip.compress(header * 1000)] * 2000 + [gzip.compress(header + bytes(1024))]
    (path := tmp_path / "layer").write_bytes(b"".join(parts))
    with capped(), pytest.raises(MiragedError, match="more than 2,000,000 entries"):
        layers.check([path])


@pytest.mark.parametrize(("read", "count", "each_takes"), [(rows, 20_000, 150), (layer, 5000, 100)])
def test_memory_grows_little_on_the_way_to_those_limits(read, count, each_takes, tmp_path):
    """The bytes for each row or entry include those that the test writes."""
    tracemalloc.start()
    read(count, tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < count * each_takes


@pytest.mark.parametrize(
    "filler",
    [entry("a"), entry("long" * 50), entry("a.tar", tar(entry("b"), entry("c")))],
    ids=["empty", "with an extended header", "holding a tar file"],
)
def test_too_many_entries_are_refused_long_before_the_last_is_parsed(filler, tmp_path, monkeypatch):
    """Only a parser that reached the last entry would object to it."""
    monkeypatch.setattr(layers, "MAX_ENTRIES", 100)
    first, second = tmp_path / "first", tmp_path / "second"
    first.write_bytes(gzip.compress(tar(*[filler] * 50)))
    for count, refusal in ((49, "points outside"), (50, "more than 100 entries")):
        second.write_bytes(gzip.compress(tar(*[filler] * count, entry("../out"))))
        with pytest.raises(MiragedError, match=refusal):
            layers.check([first, second])


def test_a_layer_may_be_empty(tmp_path):
    assert layer(0, tmp_path) is None
