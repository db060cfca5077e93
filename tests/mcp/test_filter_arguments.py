"""Tests of the filters for what a client sends. The server only records what it gets, and runs none of it."""

import pytest

from filter_harness import (
    APPROVER_CONFIG,
    REDACTED,
    SECRET,
    TOKEN,
    audit,
    call_count,
    decide,
    details,
    entry,
    last_received,
    line,
    reason,
    script,
    start,
    state_contains,
)
from harness import eventually
from stdio_client import text

BLOCK = "argument_filters = { credentials = 'block', injection = 'block', shell_metacharacters = 'block' }"
PER_TOOL = "argument_filters = { shell_metacharacters = 'block', tools.run.shell_metacharacters = 'off' }"
CONFIG = (
    APPROVER_CONFIG
    + entry("block", BLOCK)
    + entry("per_tool", PER_TOOL)
    + entry("redact", "argument_filters.credentials = 'redact'")
    + entry("ask", "argument_filters = { credentials = 'ask', injection = 'ask' }")
)


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    return start_shared_daemon(CONFIG)


def test_a_blocked_request_never_reaches_the_server(daemon, connect):
    client = start(connect, daemon, "block")
    for params, rule in [
        ({"arguments": {"a": [{"b": TOKEN}]}}, "credentials"),
        ({"arguments": {TOKEN: 1}}, "credentials"),
        ({"inputResponses": {"a": {"content": TOKEN}}, "requestState": "1"}, "credentials"),
        ({"arguments": {"path": "../../notes"}}, "injection"),
        ({"arguments": {"query": "1 UNION SELECT 1"}}, "injection"),
        ({"arguments": {"branch": "main;true"}}, "shell_metacharacters"),
    ]:
        result = client.result("tools/call", {"name": "run", **params})
        assert (reason(result), details(result)["sandboxd/rule"]) == ("CONTENT_BLOCKED", f"filter:{rule}")
        assert "Nothing was done" in text(result) and SECRET not in text(result)
    for method, params in [
        ("prompts/get", {"name": "p", "arguments": {"a": TOKEN}}),
        ("resources/read", {"uri": TOKEN}),
    ]:
        assert reason(client.request(method, params)) == "CONTENT_BLOCKED"
    assert last_received(client)["method"] in ("initialize", "tools/list")

    assert text(client.call("run", {"branch": "feature/x-1", "title": "Fix the build"})) == "ok"
    records = eventually(lambda: audit(daemon, "--action=filter", "--outcome=blocked"))
    assert records[0]["detail"] == {"in": "arguments", "filters": {"credentials": 1}}
    assert not state_contains(daemon, SECRET)


def test_a_tool_can_have_other_filters_than_its_entry(daemon, connect):
    client = start(connect, daemon, "per_tool")
    assert [reason(client.call(tool, {"a": "x | y"})) for tool in ("run", "other")] == [
        None,
        "CONTENT_BLOCKED",
    ]


def test_the_server_gets_redacted_arguments_and_the_model_is_told(daemon, connect):
    client = start(connect, daemon, "redact")
    result = client.call("run", {"body": f"Use {TOKEN}.", "n": 1})
    assert last_received(client)["params"]["arguments"] == {"body": f"Use {REDACTED}.", "n": 1}
    assert "redacted 1 credential in the call before the tool got it" in text(result)
    assert result["_meta"] == {"sandboxd/filtered": {"redacted_arguments": {"credentials": 1}}}


def test_an_approval_covers_one_credential_which_it_neither_shows_nor_stores(daemon, connect):
    client = start(connect, daemon, "ask")
    approval = decide(daemon, client.call("run", {"body": TOKEN}))
    assert approval["request_json"].replace('": ', '":') == f'{{"body":"{REDACTED}"}}'
    assert approval["reason"] == "The arguments have 1 credential"
    assert reason(client.call("run", {"body": TOKEN + "x"})) == "APPROVAL_REQUIRED"
    assert call_count(client) == 0 and not state_contains(daemon, SECRET)
    assert text(client.call("run", {"body": TOKEN})) == "ok"
    assert last_received(client)["params"]["arguments"] == {"body": TOKEN}


@pytest.mark.parametrize(
    ("server", "expected"), [("redact", REDACTED), ("block", "blocked"), ("ask", "blocked")]
)
def test_the_answer_to_a_request_of_the_server_is_filtered(daemon, connect, server, expected):
    client = start(connect, daemon, server)
    client.call(
        "run", **script(lines=[line(id="s1", method="elicitation/create", params={"message": "Key?"})])
    )
    client.send({"id": "s1", "result": {"action": "accept", "content": {"key": TOKEN}}})
    received = last_received(client)
    assert received["id"] == "s1" and expected in str(received) and SECRET not in str(received)
    eventually(lambda: "the client's answer, which has 1 credential" in client.stderr())
