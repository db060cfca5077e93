"""Runs the server scenarios of MCP's conformance suite against the gateway, with the server in a Run."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tools import CONFORMANCE, NODE

# The suite runs these without requiring them. They test the transport, so the gateway must pass them too.
EXTRA = {
    "2026-07-28": ["http-header-validation", "http-custom-header-server-validation"],
    "2025-11-25": ["server-session-lifecycle"],
}


@pytest.mark.parametrize(("revision", "count"), [("2026-07-28", 37), ("2025-11-25", 30)])
def test_every_required_server_scenario_passes(gateway, user, tmp_path, revision, count):
    preloads = [
        f"--require={Path(__file__).with_name(name)}" for name in ("add_token.cjs", "patient_timers.cjs")
    ]
    command = [NODE, *preloads, CONFORMANCE, "server"]
    options = ["--url", f"{gateway.url}/mcp/both", "--requirements", revision, "--output-dir", tmp_path]
    env = {**os.environ, "TOKEN": gateway.token("/mcp/both", sub=user)}
    suite = subprocess.run([*command, *options], env=env, capture_output=True, text=True, timeout=600)

    required = yaml.safe_load((CONFORMANCE.parents[1] / f"requirements/{revision}.yaml").read_text())[
        "server"
    ]
    assert len(required) == count
    checks = {
        re.fullmatch(r"server-(.*)-\d{4}-\d\d-\d\dT.*", path.parent.name)[1]: json.loads(path.read_text())
        for path in tmp_path.glob("*/checks.json")
    }
    problems = [
        (scenario, check["id"], check["status"], check.get("errorMessage"))
        for scenario in required + EXTRA[revision]
        for check in checks[scenario]
        if check["status"] not in ("SUCCESS", "INFO")
    ]
    assert problems == []
    assert all(any(check["status"] == "SUCCESS" for check in checks[scenario]) for scenario in required)
    assert suite.returncode == 0, suite.stdout + suite.stderr
