"""The fixtures of the tests of the set-up and release scripts, which need no privileges."""

import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def checkout():
    return Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def run():
    """Returns a function that runs a command. It returns stdout, or stderr if the command should fail."""

    def run(*command, fails=False, **options):
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert (done.returncode != 0) == fails, done.stdout + done.stderr
        return done.stderr if fails else done.stdout

    return run
