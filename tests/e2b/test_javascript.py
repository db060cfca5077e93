"""Runs the tests in js/, which drive E2B's JavaScript SDKs, with Node's own test runner."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from endpoint import KEYS
from harness import CHECKOUT

INSTALLED = CHECKOUT / "target/e2b"


@pytest.fixture
def run_tests(tmp_path):
    # Node looks for a package beside the module that imports it, so the tests run from a copy.
    shutil.copytree(Path(__file__).with_name("js"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "node_modules").symlink_to(INSTALLED / "node_modules")

    def run(area, **variables):
        command = [INSTALLED / "node/bin/node", "--test-reporter=spec", f"{area}.test.mjs"]
        env = {**os.environ, "OTHER_KEY": KEYS["bob"], "NO_COLOR": "1", **variables}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)
        if done.returncode or not re.search(r"\bpass [1-9]", done.stdout):
            pytest.fail(done.stdout + done.stderr, pytrace=False)

    return run


@pytest.mark.parametrize("area", ["sandboxes", "commands", "terminals", "files", "interpreter"])
def test_an_area_works(each_endpoint, run_tests, area):
    run_tests(area)


def test_ports_work(tls_endpoint, run_tests):
    run_tests("ports")


def test_templates_work(each_endpoint, base_image, run_tests):
    run_tests("templates", BASE_IMAGE=base_image)
