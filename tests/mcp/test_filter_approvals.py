"""Tests of results that a filter holds for an approval. None of these daemons has a policy."""

import base64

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
    reason,
    reload,
    returning,
    script,
    start,
    state_contains,
    text_result,
)
from harness import eventually
from stdio_client import text

ASK = "result_filters = { credentials = 'ask', email_addresses = 'ask', card_numbers = 'redact' }"
CONFIG = APPROVER_CONFIG + entry("a", ASK)


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    return start_shared_daemon(CONFIG)


def test_the_repeat_gets_the_approved_result_and_the_tool_runs_once(daemon, connect):
    client, params = start(connect, daemon, "a"), returning(f"{TOKEN} ann@example.com 4111111111111111")
    held = client.call("run", {"case": "once"}, **params)
    assert "The request has run" in text(held) and "1 credential and 1 email address" in text(held)
    assert details(client.call("run", {"case": "once"}, **params)) == details(held)

    approval = decide(daemon, held)
    assert f"{REDACTED} ann@example.com [REDACTED card number]" in approval["request_json"]
    assert not state_contains(daemon, SECRET)
    released = client.call("run", {"case": "once"}, **params)
    assert released["content"][0]["text"] == f"{TOKEN} ann@example.com [REDACTED card number]"
    assert call_count(client) == 1
    eventually(lambda: audit(daemon, "--action=filter", "--outcome=released"))

    # The approval is used up, so a further call is a new one.
    assert reason(client.call("run", {"case": "once"}, **params)) == "APPROVAL_REQUIRED"
    assert call_count(client) == 2


@pytest.mark.parametrize("template", ["ann@example.com {}", "{} ann@example.com"])
def test_in_base64_only_the_filters_that_redact_change_the_text(daemon, connect, template):
    client = start(connect, daemon, "a")
    blob = base64.b64encode(template.format("4111111111111111").encode()).decode()
    params = {"uri": f"a:{blob}", **script(result={"contents": [{"blob": blob}]})}
    decide(daemon, client.request("resources/read", params))
    [content] = client.result("resources/read", params)["contents"]
    assert content["blob"] == base64.b64encode(template.format("[REDACTED card number]").encode()).decode()


def test_a_denied_result_is_never_delivered(daemon, connect):
    client = start(connect, daemon, "a")
    decide(daemon, client.call("run", {"case": "denied"}, **returning(TOKEN)), "deny")
    assert reason(client.call("run", {"case": "denied"}, **returning(TOKEN))) == "APPROVAL_DENIED"
    assert call_count(client) == 1


def test_under_a_key_one_approval_serves_every_retry(daemon, connect):
    client, params = start(connect, daemon, "a"), returning("bob@example.com", key="held")
    held = client.call("run", **params)
    assert details(client.call("run", **params)) == details(held)
    decide(daemon, held)
    assert [client.call("run", **params) for _ in range(2)] == [text_result("bob@example.com")] * 2
    assert call_count(client) == 1


def test_identical_calls_in_parallel_each_keep_their_result(start_daemon, connect, folder):
    daemon = start_daemon(APPROVER_CONFIG + entry("a", ASK, mounts=[f"{folder}:/signal"]))
    client, addresses = start(connect, daemon, "a"), ["ann@example.com", "bob@example.com"]
    scripts = [script(result=text_result(address), wait_for="/signal/go") for address in addresses]
    request_ids = [client.start("tools/call", {"name": "run", **params}) for params in scripts]
    eventually(lambda: len(audit(daemon, "--action=call_tool", "--outcome=started")) == 2)
    (folder / "go").touch()
    assert [reason(client.response(it)["result"]) for it in request_ids] == ["APPROVAL_REQUIRED"] * 2
    for address in addresses:
        assert address in decide(daemon, client.call("run"))["request_json"]
        assert client.call("run") == text_result(address)
    assert call_count(client) == 2


def test_a_resource_is_delivered_as_the_approver_saw_it(daemon, connect):
    client = start(connect, daemon, "a")

    def read(address):
        return client.request("resources/read", {"uri": "a:b", **script(result={"contents": [address]})})

    assert decide(daemon, read("ann@example.com"))["target"] == "a/resources/read"
    assert read("eve@example.com")["result"] == {"contents": ["ann@example.com"]}
    assert reason(read("eve@example.com")) == "APPROVAL_REQUIRED"


def test_an_approval_does_not_outlast_its_result_or_a_stricter_filter(start_daemon, connect):
    daemon = start_daemon(CONFIG)
    client = start(connect, daemon, "a")
    decide(daemon, client.call("run", **returning(TOKEN)))
    client.close()
    daemon.restart()

    client = start(connect, daemon, "a")
    lost = client.call("run", **returning(TOKEN))
    assert reason(lost) == "CONTENT_BLOCKED" and "has already run" in text(lost)
    assert call_count(client) == 0
    decide(daemon, client.call("run", **returning(TOKEN)))
    reload(daemon, APPROVER_CONFIG + entry("a", "result_filters.credentials = 'block'"))
    assert reason(client.call("run", **returning(TOKEN))) == "CONTENT_BLOCKED"
    assert call_count(client) == 1
