"""Runs whole Inspect evals with a scripted model. Inspect has to discover the provider by itself."""

import subprocess
import sys

import anyio
import pytest
from evals import MODEL, evaluate, own_folders, script, script_outputs  # noqa: F401
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, bash_session, text_editor
from inspect_ai.util import sandbox

from harness import SLOWDOWN
from sandboxd.inspect_ai import SandboxdConfig, SandboxdEnvironment


def tool_results(tools, *calls):
    outputs = [ModelOutput.for_tool_call(MODEL, *call) for call in calls] + [
        ModelOutput.from_content(MODEL, "done")
    ]
    for output in outputs:
        # Without a usage, Inspect would download a tokenizer to count the tokens.
        output.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
    log = evaluate([use_tools(tools), generate()], model=get_model(MODEL, custom_outputs=outputs))
    assert log.status == "success", log.error
    return [message for message in log.samples[0].messages if message.role == "tool"]


def test_inspect_finds_the_provider_by_its_name():
    find = "import inspect_ai.util._sandbox.registry as r; print(r.registry_find_sandboxenv('sandboxd'))"
    assert b"SandboxdEnvironment" in subprocess.check_output([sys.executable, "-c", find])


def test_bash_session_keeps_its_shell_and_the_editor_works(daemon):
    def submit(text):
        return "bash_session", {"action": "type_submit", "input": text}

    results = tool_results(
        [bash_session(wait_for_output=20 * SLOWDOWN), text_editor()],
        submit("cd /tmp; answer=$((6*7))"),
        ("text_editor", {"command": "create", "path": "/tmp/note", "file_text": "edited"}),
        submit("echo $(whoami)-$answer-$(cat note)"),
        # The tool returns at a pause in the output, which may come before the answer.
        *[submit("true")] * SLOWDOWN,
    )
    assert "sandbox-42-edited" in "".join(result.text for result in results[2:]), results


def test_what_a_model_gets_wrong_does_not_end_its_sample(start_daemon):
    start_daemon("limits.rates.exec = '1/s'")
    commands = ["echo \0", "#" * 140_000, "getent hosts example.com", "echo fine"]
    nul, long, denied, fine = tool_results(bash(), *(("bash", {"command": text}) for text in commands))
    assert "NUL" in nul.text and "argv" in long.text and "denied example.com" in denied.text
    assert fine.text == "fine\n"


def test_a_timeout_is_cut_to_what_the_profile_grants(start_daemon):
    start_daemon(f"profiles.default.max.timeout = {SLOWDOWN**2}")
    [slow] = tool_results(bash(timeout=3600), ("bash", {"command": "sleep 600"}))
    assert slow.error.type == "timeout"


async def test_reading_a_special_file_or_a_bad_path_gives_an_error_that_inspect_handles(daemon):
    environments = await SandboxdEnvironment.sample_init("rigged", None, {})
    environment = environments["default"]
    await environment.exec(["sh", "-c", "mkfifo pipe; ln -s loop loop; touch file"])
    for path in "pipe", "loop", "file/below", "nul\0", "long" * 100, "":
        with pytest.raises((FileNotFoundError, PermissionError, IsADirectoryError)):
            await environment.read_file(path)
    await SandboxdEnvironment.sample_cleanup("rigged", None, environments, False)


def test_samples_wait_for_a_full_host(start_daemon):
    start_daemon("capacity.max_runs = 1")
    samples = [Sample("go", files={"note": str(number)}, setup="echo set >>note") for number in range(3)]
    assert script_outputs(evaluate(script("cat note"), samples=samples)) == ["0set\n", "1set\n", "2set\n"]


def test_a_run_lasts_as_long_as_its_sample_and_no_timeout_means_none(start_daemon):
    start_daemon("profiles.default.timeout = 1")
    ttl = 3 * SLOWDOWN
    log = evaluate(
        script(f"sleep {ttl}; echo alive", pause=2), SandboxdConfig(ttl=ttl, allow=["example.com"])
    )
    assert (script_outputs(log), log.eval.sandbox.config.allow) == (["alive\n"], ("example.com",))


def test_a_sample_reuses_the_connection_of_the_one_before(daemon):
    connections = []

    async def look(state, _):
        connections.append(sandbox().as_type(SandboxdEnvironment).run._connection)
        return state

    log = evaluate(solver(lambda: look)(), samples=[Sample("go") for _ in range(3)], max_samples=1)
    assert log.status == "success" and len(connections) == 3
    assert len(set(connections)) == 1 and connections[0].is_closing


def test_a_sample_that_is_cut_short_leaves_no_run(daemon):
    log = evaluate(script("sleep 600"), time_limit=2)
    assert (log.samples[0].limit.type, daemon.run_ids()) == ("time", [])


def test_runs_stay_when_asked_and_are_cleaned_up_later(daemon):
    evaluate(script("true"), sandbox_cleanup=False)
    other = daemon.cli("create").stdout.strip()
    assert len(daemon.run_ids()) == 2
    anyio.run(SandboxdEnvironment.cli_cleanup, None)
    assert daemon.run_ids() == [other]
    daemon.cli("rm", other)
