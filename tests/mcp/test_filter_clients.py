"""Tests of content filters with an official client, and with a remote server."""

import json
import subprocess
from pathlib import Path

import pytest

from filter_harness import REDACTED, SECRET, TOKEN, entry, reason, start
from harness import SANDBOXD, SLOWDOWN
from remote_fixtures import Remotes, remote
from stdio_client import text
from tools import SDKS

SCHEMA = {"type": "object", "properties": {"card": {"type": "integer"}}}
WITH_SCHEMA = f"env.OUTPUT_SCHEMA = '{json.dumps(SCHEMA)}'\n"
CONFIG = entry("redact", WITH_SCHEMA + "result_filters.card_numbers = 'redact'") + entry(
    "block", WITH_SCHEMA + "result_filters = { card_numbers = 'block', max_size = '8KiB' }"
)


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    return start_shared_daemon(CONFIG)


def test_a_client_that_checks_output_schemas_accepts_a_redacted_result(daemon):
    servers = {"a": [str(SANDBOXD), "mcp", "run", "redact"]}
    command = [
        SDKS / "python/bin/python",
        "-B",
        Path(__file__).parent / "stock/client.py",
        json.dumps(servers),
    ]
    result = {"content": [], "structuredContent": {"card": 4111111111111111}}
    call = json.dumps(["a", "run", {"script": {"result": result}}]) + "\n"
    output = subprocess.check_output(command, input=call, env=daemon.env, text=True, timeout=120 * SLOWDOWN)
    assert json.loads(output)["structuredContent"] == {"card": "[REDACTED card number]"}


def test_an_output_schema_is_replaced_only_if_a_filter_redacts(daemon, connect):
    replaced, kept = (
        start(connect, daemon, server).result("tools/list")["tools"][-1]["outputSchema"]
        for server in ("redact", "block")
    )
    assert "sandboxd has removed this schema" in replaced["description"] and kept == SCHEMA


def test_a_remote_server_is_filtered_in_both_directions(daemon, connect, site):
    server = site(remote.RemoteServer)
    server.tools["leak"] = lambda _: TOKEN
    filters = "result_filters.credentials = 'redact'\nargument_filters.credentials = 'block'"
    client = start(connect, daemon, Remotes(daemon).add(server.url, filters))
    assert text(client.call("leak")).startswith(REDACTED)
    assert reason(client.call("echo", {"text": TOKEN})) == "CONTENT_BLOCKED"
    assert server.calls == ["leak"] and not server.has_seen(SECRET)
