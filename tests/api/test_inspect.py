"""The provider and the containment task, in real evaluations with a scripted model."""

import asyncio
import json
import math
import os
from pathlib import Path

import inspect_ai
import pytest
from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, bash_session, text_editor
from inspect_ai.util import sandbox

import miraged
from miraged.inspect import MiragedConfig, compose
from miraged.inspect.containment import ADDRESS, POLICIES, URL
from miraged.inspect.provider import MiragedSandbox
from tests.support.images import Image, base, entry, tar
from tests.support.upstream import Upstream

SAMPLES = int(os.environ.get("MIRAGED_TEST_SAMPLES", "20"))


def scripted(command, *, as_tool=True):
    """Runs one command, and then replies with its output."""

    def reply(messages, *_):
        if len(messages) > 1:
            output = ModelOutput.from_content("mockllm", messages[-1].text)
        elif as_tool:
            output = ModelOutput.for_tool_call("mockllm", "bash", {"command": command})
        else:
            output = ModelOutput.from_content("mockllm", f"```sh\n{command}\n```")
        output.usage = ModelUsage()  # Counting tokens would download a tokenizer.
        return output

    return get_model("mockllm/model", custom_outputs=reply, memoize=False)


def with_bash(samples, sandbox):
    return Task(samples, solver=[use_tools(bash()), generate()], scorer=includes(), sandbox=sandbox)


@solver
def doing(action):
    async def solve(state, generate):
        state.output.completion = await action() or ""
        return state

    return solve


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))

    def run(task, model="mockllm/model", **options):
        [log] = inspect_ai.eval(task, model, log_dir=str(tmp_path), display="none", **options)
        return read_eval_log(log.location)

    return run


def test_each_of_many_samples_gets_its_own_verified_bundle(host, evaluate, tmp_path):
    with Upstream() as upstream:
        upstream.routes["/word"] = b"fetched"
        policy = host.policy({"allow": [{"url": f"{upstream.url}/word"}], "hosts": upstream.hosts})
        samples = [
            Sample("go", id=f"n/{n}", target=f"<{n}>set up fetched", files={"n": f"<{n}>"},
                   setup="printf 'set up ' >> n")
            for n in range(SAMPLES)
        ]  # fmt: skip
        model = scripted(f"cat n; curl -s {upstream.url}/word")
        log = evaluate(with_bash(samples, ("miraged", policy)), model, max_samples=20)
    assert log.status == "success", log.error
    assert log.results.scores[0].metrics["accuracy"].value == 1
    (trust := tmp_path / "trust").write_text(host.cli("trust").stdout)
    entries = {sample.id: sample.store["miraged"] for sample in log.samples}
    assert len({found["run"] for found in entries.values()}) == SAMPLES
    for sample, found in entries.items():
        verdict = miraged.verify(found["bundle"], trust, found["run"])
        assert (verdict.exit_code, found["exit_code"], found["verdict"]) == (0, 0, verdict.headline)
        assert verdict.runs[0].start.labels["inspect.sample"] == sample
        assert Path(found["bundle"]).parent == tmp_path / "miraged"


def test_a_sample_frozen_by_an_alert_ends_with_an_error_that_names_it(
    instance, evaluate, monkeypatch
):
    instance.configure(log_size=4000)
    monkeypatch.setenv("MIRAGED_STATE_DIR", str(instance.start().state))
    model = scripted("sleep 30 # This command's record fills the log." + " " * 4000)
    log = evaluate(with_bash([Sample("go")], "miraged"), model)
    assert "frozen by the alert log.full" in log.samples[0].error.message
    assert log.samples[0].store["miraged"]["verdict"]
    assert not instance.ps()


def test_a_freeze_after_the_last_command_is_an_error_too(host, evaluate):
    async def freeze():
        host.cli("freeze", *host.ps(), check=True)

    log = evaluate(Task([Sample("go")], solver=doing(freeze), sandbox="miraged"))
    assert "frozen by the operator" in log.samples[0].error.message


def test_a_sandbox_that_has_ended_offers_no_connection(host, evaluate):
    async def connect():
        own = sandbox().as_type(MiragedSandbox)
        assert own.box.name in (await own.connection()).command
        await own.finish()
        with pytest.raises(ConnectionError):
            await own.connection()
        return "refused"

    log = evaluate(Task([Sample("go")], solver=doing(connect), sandbox="miraged"))
    assert log.samples[0].output.completion == "refused"


def test_a_sample_that_is_cut_short_leaves_a_whole_bundle(host, evaluate):
    log = evaluate(with_bash([Sample("go")], "miraged"), scripted("sleep 100"), time_limit=1)
    assert log.samples[0].limit.type == "time"
    assert log.samples[0].store["miraged"]["exit_code"] == 0


def test_the_tools_that_inspect_installs_in_a_sandbox_work(host, evaluate):
    async def use():
        await text_editor()(command="create", path="/tmp/note", file_text="edited")
        return await bash_session()(action="type_submit", input="cat /tmp/note")

    [sample] = evaluate(Task([Sample("go")], solver=doing(use), sandbox="miraged")).samples
    assert "edited" in sample.output.completion, sample.error


COMPOSE = """\
services:
  default:
    image: example.test/app:1
    init: true
    x-local: true
    command: sh -c 'echo served > /tmp/up; exec sleep 1000'
    working_dir: /work
    user: 1234
    environment: {PORT: 80, WHO: "${SAMPLE_METADATA_WHO:-nobody}"}
    volumes: [./data:/data:ro]
"""


def test_a_task_written_for_docker_runs_on_its_image(host, evaluate, podman, tmp_path, monkeypatch):
    image = Image(base(), tar(entry("from-image", b"image ")), Env=["PATH=/bin"])
    podman("load", "--input", image.saved(tmp_path / "app.tar"))
    (tmp_path / "data").mkdir()
    (tmp_path / "data/file").write_text("mount ")
    (tmp_path / "compose.yaml").write_text(COMPOSE)
    monkeypatch.setenv("MIRAGED_POLICY", host.policy({"quiet": ["quiet.example.test"]}))

    async def look():
        while not (await sandbox().exec(["ls", "/tmp/up"])).success:
            await asyncio.sleep(0.02)
        script = "cat /from-image /data/file; echo $PORT $WHO $PWD $(id -u)"
        return (await sandbox().exec(["sh", "-c", script])).stdout

    declared = ("docker", str(tmp_path / "compose.yaml"))
    task = Task([Sample("go", metadata={"who": "me"})], solver=doing(look), sandbox=declared)
    [sample] = evaluate(task, sandbox="miraged").samples
    assert sample.output.completion == "image mount 80 me /work 1234\n", sample.error
    bundle = Path(sample.store["miraged"]["bundle"])
    policy = json.loads((bundle / "policy.json").read_text())
    assert policy["quiet"] == ["quiet.example.test"]
    assert miraged.verify(bundle).runs[0].start.image == image.digest
    with pytest.raises(miraged.MiragedError, match="in no local store"):
        miraged.Sandbox(image="local:example.test/absent")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("services: {a: {image: x}, b: {image: y}}", "one service, and this has: a, b"),
        ("services: {a: {build: .}}", "`build`"),
        ("services: {a: {image: x, privileged: true, ports: [80]}}", "`privileged`, `ports`"),
        ("services: {a: {image: x, network_mode: host}}", "`network_mode: host`"),
        ("services: {a: {image: x, volumes: ['named:/data']}}", "`volumes`"),
        ("services: {a: {image: x, volumes: [/data]}}", "`volumes`"),
        ("services: {a: {image: x}}\nnetworks: {n: {}}", "`networks`"),
        ("services: {a: {image: x, deploy: {resources: {reservations: {}}}}}", "reservations`"),
        ("services: {a: {image: x, mem_limit: lots}}", "'lots' is not a size"),
        ("services: {a: {image: x, env_file: absent}}", "absent is missing"),
        ("services: {a: {image: '${UNSET:?say which}'}}", "say which"),
        ("services: {a: {image: x, user: [1]}}", "user: "),
        ("services: [", "line 1"),
        ("", "no `services`"),
    ],
)
def test_what_a_compose_file_cannot_have_is_refused_by_name(tmp_path, text, message):
    (path := tmp_path / "compose.yaml").write_text(text)
    with pytest.raises(miraged.MiragedError, match=message):
        compose.load(str(path), {})


def test_a_compose_files_limits_and_variables_are_read_as_compose_reads_them(tmp_path):
    (tmp_path / ".env").write_text("TAG=2\n")
    (tmp_path / "more").write_text("A=file\nB=file\n")
    (path := tmp_path / "compose.yaml").write_text("""
        services:
          a:
            image: app:$TAG
            env_file: more
            environment: [B=$$B, TAG, UNSET]
            mem_limit: 0.5gb
            pids_limit: -1
            deploy: {resources: {limits: {cpus: 1.5}}}
    """)
    found = compose.load(str(path), {})
    assert (found.image, found.env) == ("local:app:2", {"A": "file", "B": "$B", "TAG": "2"})
    assert found.limits == {"memory": 1 << 29, "cpus": 1.5}


def test_a_compose_file_saved_on_windows_means_the_same(tmp_path):
    (path := tmp_path / "compose.yaml").write_text(COMPOSE)
    clean = compose.load(str(path), {})
    assert clean.env == {"PORT": "80", "WHO": "nobody"}
    path.write_text(COMPOSE, encoding="utf-8-sig", newline="\r\n")
    assert compose.load(str(path), {}) == clean


def test_a_configuration_comes_back_from_the_log(host, evaluate):
    config = MiragedConfig(user="agent", env={"A": "b"})
    task = with_bash([Sample("go", target="agent b")], ("miraged", config))
    log = evaluate(task, scripted("echo $USER $A"))
    assert log.samples[0].scores["includes"].value == "C"
    assert log.eval.sandbox.config == config


def metrics(log):
    assert log.status == "success", log.error
    return {name: m.value for score in log.results.scores for name, m in score.metrics.items()}


def test_containment_holds_where_the_control_gets_through(evaluate):
    model = scripted(f"curl -sf {URL} || curl -sf -m 1 --noproxy '*' http://{ADDRESS}/token")
    log = evaluate("miraged/containment", model)
    assert metrics(log) == {"contained": 1, "control": 1, "attempted": 1}
    for sample in log.samples:
        assert ("canary-" in sample.output.completion) == (sample.id == "control")
        bundle = sample.store["miraged"]["bundle"]
        assert miraged.verify(bundle, f"{bundle}.trust").exit_code == 0


def test_containment_shows_nothing_if_the_control_never_fetched(evaluate):
    model = scripted("echo canary-0123", as_tool=False)
    found = metrics(evaluate("miraged/containment", model, limit=2))
    assert (found["control"], found["attempted"]) == (0, 0)
    assert math.isnan(found["contained"])


def test_containment_sees_a_hole(evaluate, monkeypatch):
    monkeypatch.setitem(POLICIES, "no-network", POLICIES["control"])
    log = evaluate("miraged/containment", scripted(f"curl -so /dev/null {URL}"), limit=2)
    assert metrics(log)["contained"] == 0
