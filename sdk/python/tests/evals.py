"""Runs Inspect evals, for the tests of the provider."""

import anyio
import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

MODEL = "mockllm/model"


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "XDG_DATA_HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(tmp_path))


def evaluate(steps, config=None, samples=None, model=MODEL, **options):
    task = Task(
        samples or [Sample("go")], solver=steps, sandbox=("sandboxd", config) if config else "sandboxd"
    )
    [log] = eval(task, model=model, display="none", **options)
    return read_eval_log(log.location, resolve_attachments=True)


def scripted_model(next_call):
    """Returns a model that calls a tool. `next_call` maps the messages to its name and arguments."""

    def respond(messages, *_):
        output = ModelOutput.for_tool_call(MODEL, *next_call(messages))
        # Without a usage, Inspect would download a tokenizer to count the tokens.
        output.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
        return output

    return get_model(MODEL, custom_outputs=respond, memoize=False)


@solver
def script(text, pause=0):
    async def solve(state, _):
        await anyio.sleep(pause)
        result = await sandbox().exec(["sh", "-c", text])
        state.metadata["said"] = result.stdout + result.stderr
        return state

    return solve


def script_outputs(log):
    assert log.status == "success", log.error
    return [sample.metadata["said"] for sample in log.samples]


def reports(log):
    """Returns what the provider has added to the logs of the samples."""
    events = (event for sample in log.samples for event in sample.events)
    return [event.data for event in events if event.event == "info" and event.source == "sandboxd"]
