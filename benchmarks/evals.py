"""Whole Inspect evaluations, beside the same in Inspect's `local` sandbox, which isolates nothing.

The model is a script that answers at once, so sandboxes are as large a share as they can be.
"""

import os
from contextlib import closing
from functools import partial
from pathlib import Path

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import tool
from inspect_ai.util import sandbox

from benchmarks.common import milliseconds, row, turns
from tests.support.instance import Instance

CALLS = 3


@tool
def cat():
    """Not the `bash` tool: in `local`, its login shell would time this host's profile."""

    async def execute() -> str:
        """Prints the sample's file."""
        return (await sandbox().exec(["cat", "given"])).stdout

    return execute


def reply(messages, *_) -> ModelOutput:
    if len(messages) > 2 * CALLS:
        output = ModelOutput.from_content("mockllm", messages[-1].text)
    else:
        output = ModelOutput.for_tool_call("mockllm", "cat", {})
    output.usage = ModelUsage()  # Counting tokens would download a tokenizer.
    return output


def evaluate(folder: Path, count: int, kind: str) -> None:
    samples = [Sample("Go", target=f"<{n}>", files={"given": f"<{n}>"}) for n in range(count)]
    solver = [use_tools(cat()), generate()]
    task = inspect_ai.Task(samples, solver=solver, scorer=includes(), sandbox=kind)
    model = get_model("mockllm/model", custom_outputs=reply, memoize=False)
    [log] = inspect_ai.eval(task, model, log_dir=str(folder / "logs"), display="none")
    assert log.results and log.results.scores[0].metrics["accuracy"].value == 1, log.error


def main(folder: Path) -> None:
    with closing(Instance(folder / "inspect").start()) as up:
        os.environ |= {"MIRAGED_STATE_DIR": str(up.state), "XDG_DATA_HOME": str(folder)}
        for count, what in (1, "1 sample"), (30, "30 samples"):
            ways = (partial(evaluate, folder, count, kind) for kind in ("miraged", "local"))
            ours, theirs = turns(3, *(partial(milliseconds, way) for way in ways))
            row(f"Inspect: {what} of {CALLS} commands", "ms", ours, "`local`", theirs)
