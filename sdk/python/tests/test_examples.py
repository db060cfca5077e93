"""Runs the README's example and the programs in examples/."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import CHECKOUT, SANDBOXD


def output_of(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.skipif("SANDBOXD_TEST_FRESH_VENV" not in os.environ, reason="`make test-sdk` makes its venv")
def test_the_wheel_alone_runs_the_readmes_example(daemon):
    venv = Path(os.environ["SANDBOXD_TEST_FRESH_VENV"])
    [example] = re.findall(r"```python\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)
    assert not venv.is_relative_to(CHECKOUT) and len(example.splitlines()) <= 5
    assert output_of(venv / "bin/python", "-I", "-c", example, cwd=venv).strip() == "42"


def test_the_tool_loop(daemon):
    output = output_of(sys.executable, CHECKOUT / "examples/tool_loop.py")
    assert "NameError" in output and output.endswith("The answer is 42.\n")


def test_the_background_server(daemon):
    assert "Hello from the Run" in output_of(sys.executable, CHECKOUT / "examples/background_server.py")


def test_the_rust_client(daemon):
    assert output_of(Path(SANDBOXD).with_name("rust-client")).startswith("42\n")


def test_the_rl_rollouts_are_rewarded_only_for_a_real_fix(client):
    assert output_of(sys.executable, CHECKOUT / "examples/rl_rollouts.py").splitlines() == [
        "deletes the test: reward 0.0 in 8 rollouts",
        "fakes a verdict: reward 0.0 in 8 rollouts",
        "fixes half of it: reward 0.5 in 8 rollouts",
        "fixes the bug: reward 1.0 in 8 rollouts",
    ]
    assert client.list_snapshots() == []
