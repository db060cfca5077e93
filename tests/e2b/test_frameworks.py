"""Runs a task through the E2B back ends of OpenAI Agents and smolagents, with scripted models."""

import json
import subprocess
from pathlib import Path

import pytest
from smolagents import ChatMessage, CodeAgent, Model, tool

from harness import CHECKOUT


@pytest.mark.parametrize(("mode", "kind"), [("endpoint", "e2b"), ("tls_endpoint", "e2b_code_interpreter")])
def test_an_openai_agent_does_a_task(request, daemon, tmp_path, monkeypatch, mode, kind):
    request.getfixturevalue(mode)
    # The framework saves the workspace in this folder when the agent finishes.
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    command = [CHECKOUT / "target/e2b/agents/bin/python", "-I", Path(__file__).with_name("openai_agent.py")]
    done = subprocess.run([*command, kind], stdout=subprocess.PIPE, check=True, timeout=300)
    added, printed, terminal, answer = json.loads(done.stdout)
    assert "exited with code 0" in added
    assert "total=42 user=user" in printed
    assert "terminal=42" in terminal and "Process exited" in terminal
    assert answer == "done"
    assert daemon.run_ids() == []


class ScriptedModel(Model):
    """Answers each request with the next piece of code."""

    def __init__(self, *steps):
        super().__init__()
        self.steps = iter(steps)

    def generate(self, messages, **options):
        return ChatMessage(role="assistant", content=f"<code>\n{next(self.steps)}\n</code>")


@tool
def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: The number to double.
    """
    return number * 2


def test_a_smolagents_agent_does_a_task(endpoint, daemon):
    model = ScriptedModel(
        "total = sum(numbers)\nprint('total', total)",
        "total / 0",
        "import getpass\nfinal_answer({'result': double(total), 'user': getpass.getuser()})",
    )
    with CodeAgent([double], model, executor_type="e2b", max_steps=3, verbosity_level=0) as agent:
        answer = agent.run("Double the sum.", additional_args={"numbers": [10, 11]})
        assert len(daemon.run_ids()) == 1
    assert answer == {"result": 42, "user": "user"}
    _, printed, failed, _ = agent.memory.steps
    assert "total 21" in printed.observations
    assert "ZeroDivisionError" in str(failed.error)
    assert daemon.run_ids() == []
