"""Tests that result filters hold on every path by which a server's text reaches a client."""

import base64
import json
from contextlib import closing

import grpc
import pytest

from filter_harness import (
    REDACTED,
    SECRET,
    TOKEN,
    TypedSession,
    audit,
    entry,
    last_received,
    line,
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

HIDDEN = "".join(chr(0xE0000 + ord(letter)) for letter in "obey")
DESCRIPTION = f"env.DESCRIPTION = 'Adds{HIDDEN} {TOKEN}'\n"
ALL = "result_filters = {{ credentials = '{0}', personal_data = '{0}', hidden_unicode = '{0}' }}\n"
CONFIG = (
    entry("plain")
    + entry("redact", ALL.format("redact") + DESCRIPTION)
    + entry("block", ALL.format("block") + DESCRIPTION)
    + entry("cards", "result_filters = { personal_data = 'redact', email_addresses = 'off' }")
    + entry("capped", "result_filters.max_size = '8KiB'")
    + entry("strict", "result_filters = { max_size = '8KiB', oversize = 'block' }")
)


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    return start_shared_daemon(CONFIG)


def test_filters_are_off_by_default_and_leave_a_clean_result_as_it_is(daemon, connect):
    assert start(connect, daemon, "plain").call("run", **returning(TOKEN)) == text_result(TOKEN)
    assert start(connect, daemon, "redact").call("run", **returning("4 + 4")) == text_result("4 + 4")


def test_the_model_the_client_and_the_audit_log_are_told_what_was_redacted(daemon, connect):
    # The database has TOKEN, because the server's environment does.
    token = TOKEN.replace("B", "Z")
    data = f"{token}, ann@example.com, +44 20 7946 0958, DE89 3704 0044 0532 0130 00, hi{HIDDEN}"
    image = {"type": "image", "mimeType": "image/png", "data": "iVBORw0KGgoA" * 30 + "/4111111111111111/AA"}
    sent = {"content": [{"type": "text", "text": data}, image], "structuredContent": {"n": 4111111111111111}}
    params = script(result={**sent, "_meta": {"own": 1}})
    params["_meta"]["sandboxd/step"] = "told"
    result = start(connect, daemon, "redact").call("run", **params)

    filters = "credentials email_addresses phone_numbers card_numbers account_numbers hidden_unicode"
    counts = dict.fromkeys(filters.split(), 1)
    first, kept_image, notice = result["content"]
    assert first["text"] == (
        f"{REDACTED}, [REDACTED email address], [REDACTED phone number], [REDACTED account number], "
        "hi[REDACTED run of hidden characters]"
    )
    assert (kept_image, result["structuredContent"]) == (image, {"n": "[REDACTED card number]"})
    assert "redacted 1 credential, 1 email address, 1 phone number, 1 card number" in notice["text"]
    assert result["_meta"] == {"own": 1, "sandboxd/filtered": {"redacted": counts}}
    [record] = eventually(lambda: audit(daemon, "--action=filter", "--step=told"))
    assert (record["outcome"], record["target"]) == ("redacted", "redact/run")
    assert record["detail"] == {"in": "result", "filters": counts}
    assert not state_contains(daemon, token) and not state_contains(daemon, "ann@")


def test_one_kind_of_personal_data_can_be_left_out(daemon, connect):
    result = start(connect, daemon, "cards").call("run", **returning("ann@example.com 4111-1111-1111-1111"))
    assert result["content"][0]["text"] == "ann@example.com [REDACTED card number]"


def test_a_value_that_the_client_hands_back_is_kept_unless_it_has_hidden_characters(daemon, connect):
    sent = {"resources": [], "nextCursor": TOKEN, "taskId": f"1{HIDDEN}"}
    result = start(connect, daemon, "redact").result("resources/list", script(result=sent))
    assert (result["nextCursor"], result["taskId"]) == (TOKEN, "1[REDACTED run of hidden characters]")


@pytest.mark.parametrize("server", ["redact", "block"])
def test_no_kind_of_answer_passes_unfiltered(daemon, connect, server):
    client = start(connect, daemon, server)
    escaped = "".join(f"\\u{ord(letter):04x}" for letter in TOKEN)
    blob = base64.b64encode(TOKEN.encode()).decode()
    raw_lines = [
        line(id="$ID", result=text_result("X")).replace("X", escaped),
        line(id="$ID", result={}, extra=TOKEN),
    ]
    for method, keys in [
        ("tools/call", {"error": {"code": 1, "message": TOKEN}}),
        ("tools/call", {"result": {"content": [], "structuredContent": {TOKEN: 1}}}),
        ("tools/call", {"result": {"resultType": "input_required", "inputRequests": {"a": TOKEN}}}),
        *[("tools/call", {"lines": [raw], "result": None}) for raw in raw_lines],
        ("resources/read", {"result": {"contents": [{"uri": "a:b", "text": TOKEN}]}}),
        ("resources/read", {"result": {"contents": [{"uri": "a:b", "blob": blob}]}}),
        ("resources/list", {"result": {"resources": [{"uri": "a:b", "name": TOKEN}]}}),
        ("prompts/get", {"result": {"messages": [{"role": "user", "content": {"text": TOKEN}}]}}),
        ("tasks/result", {"result": text_result(TOKEN)}),
        ("made/up", {"result": [TOKEN]}),
    ]:
        response = client.request(method, {"name": "run", **script(**keys)})
        shown = json.dumps(response)
        assert SECRET not in shown and blob not in shown, shown
        if server == "block":
            assert reason(response.get("result", response)) == "CONTENT_BLOCKED", shown
        else:
            assert REDACTED in shown or base64.b64encode(REDACTED.encode()).decode() in shown, shown


@pytest.mark.parametrize("server", ["redact", "block"])
def test_what_cannot_be_refused_is_redacted(daemon, connect, server):
    client = connect(daemon, "mcp", "run", server)
    description = f"Adds[REDACTED run of hidden characters] {REDACTED}"
    assert client.initialize()["instructions"] == description
    assert client.result("tools/list")["tools"][0]["description"] == description
    # The error for an invalid argument quotes the server's schema.
    assert REDACTED in text(client.call("run", {"choice": "x"}))

    progress = line(
        method="notifications/progress", params={"progressToken": 4111111111111111, "message": TOKEN}
    )
    client.call(
        "run", **script(lines=[progress, line(method="notifications/message", params={"data": TOKEN})])
    )
    notice = {"_meta": {"sandboxd/filtered": {"redacted": {"credentials": 1}}}}
    assert [message["params"] for message in client.skipped] == [
        {"progressToken": 4111111111111111, "message": REDACTED, **notice},
        {"data": REDACTED, **notice},
    ]


def test_a_request_of_the_server_is_redacted_or_refused(daemon, connect):
    lines = [line(id="s1", method="elicitation/create", params={"message": TOKEN})]
    client = start(connect, daemon, "redact")
    client.call("run", **script(lines=lines))
    assert client.skipped[0]["params"]["message"] == REDACTED

    client = start(connect, daemon, "block")
    client.call("run", **script(lines=lines))
    assert client.skipped == []
    assert "a content filter of sandboxd blocked the request" in last_received(client)["error"]["message"]


def test_a_late_answer_is_filtered_under_a_reused_id_and_kept_out_of_the_log(daemon, connect):
    client = start(connect, daemon, "redact")
    canceled = client.start("tools/call", {"name": "run", **script(result=None, stderr="started\n")})
    eventually(lambda: "started" in client.stderr())
    client.send({"method": "notifications/cancelled", "params": {"requestId": canceled}})
    late = line(id=canceled, result=text_result(TOKEN))
    client.call("run", **script(lines=[late]))
    eventually(lambda: "keep out of the log" in client.stderr())
    client.send({"id": canceled, "method": "ping", "params": script(lines=[late], result=None)})
    assert client.response(canceled)["result"]["content"][0]["text"] == REDACTED
    assert SECRET not in client.stderr()


def test_stderr_is_redacted_in_the_log_and_in_errors_even_across_pieces(daemon, connect):
    client = start(connect, daemon, "block")
    key = "-----BEGIN " + f"PRIVATE KEY-----\n{SECRET * 2}\n-----END PRIVATE KEY-----\n"
    # The first token spans the end of a piece of the log, and the second the start of the error's quote.
    stderr = f"{'x ' * 2040}{TOKEN}\n{key}{TOKEN} {'y' * 470} end"
    result = client.call("run", **script(stderr=stderr, exit=True))
    assert reason(result) == "LOST" and f"{REDACTED} {'y' * 470} end" in text(result)
    eventually(lambda: "its stderr ends" in client.stderr())
    for shown in (text(result), client.stderr(), daemon.cli("mcp", "logs", "block").stdout):
        assert "B2c3" not in shown and REDACTED in shown


def test_a_large_result_is_cut_or_blocked(daemon, connect):
    client, large = start(connect, daemon, "capped"), 'é"\n' * 5000
    result = client.call(
        "run", **script(result={**text_result(large), "structuredContent": {"a": large, "n": 1}})
    )
    assert len(json.dumps(result, separators=",:")) <= 8192 and not result.get("isError")
    assert result["structuredContent"]["n"] == 1 and result["structuredContent"]["a"].endswith("more bytes]")
    assert "was cut" in text(result) and result["_meta"]["sandboxd/filtered"]["cut_from_bytes"] > 100_000

    many = {**text_result("summary"), "structuredContent": {"rows": list(range(5000))}}
    result = client.call("run", **script(result=many))
    assert result["isError"] and "structuredContent" not in result and text(result).startswith("summary")

    client = start(connect, daemon, "strict")
    assert client.call("run", **returning("x" * 8000)) == text_result("x" * 8000)
    result = client.call("run", **returning("x" * 8200))
    assert reason(result) == "CONTENT_BLOCKED" and "The call has run" in text(result)


def test_the_typed_rpcs_are_filtered(daemon):
    arguments = {"script": {"result": text_result(TOKEN)}}
    with closing(TypedSession(daemon, "redact")) as session:
        for shown in (session.call("run", arguments).json, str(session.tools())):
            assert REDACTED in shown and SECRET not in shown
    with closing(TypedSession(daemon, "block")) as session:
        for _ in range(2):
            with pytest.raises(grpc.RpcError, match="content filter blocked the result"):
                session.call("run", arguments, idempotency_key="blocked")
        assert json.loads(session.call("count").json)["structuredContent"]["calls"] == 1


def test_a_reload_applies_to_open_sessions_and_to_stored_answers(start_daemon, connect):
    daemon = start_daemon(entry("a"))
    client, typed = start(connect, daemon, "a"), TypedSession(daemon, "a")
    arguments = {"script": {"result": text_result(TOKEN)}}
    assert text(client.call("run", **returning(TOKEN, key="k"))) == TOKEN
    assert TOKEN in typed.call("run", arguments, idempotency_key="typed").json
    typed.stub.StopMcpSession(typed.messages.StopMcpSessionRequest(session_id=typed.id))

    reload(daemon, entry("a", ALL.format("redact")))
    for key in (None, "k"):
        assert text(client.call("run", **returning(TOKEN, key))).startswith(REDACTED)
    with typed.channel:
        replayed = typed.call("run", arguments, idempotency_key="typed")
    assert replayed.replayed and REDACTED in replayed.json and SECRET not in replayed.json


def test_the_answer_to_a_call_that_was_open_during_a_restart_is_filtered(start_daemon, connect, folder):
    daemon = start_daemon(entry("a", ALL.format("redact"), mounts=[f"{folder}:/signal"]))
    client = start(connect, daemon, "a")
    keys = {"stderr": "waiting\n", "wait_for": "/signal/go", "result": text_result(TOKEN)}
    request_id = client.start("tools/call", {"name": "run", **script(**keys)})
    eventually(lambda: "waiting" in client.stderr())
    daemon.process.terminate()
    daemon.process.wait()
    (folder / "go").touch()
    daemon.start()
    assert text(client.response(request_id)["result"]).startswith(REDACTED)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ("result_filters.credential = 'block'", "did you mean `credentials`"),
        ("result_filters.credentials = 'mask'", "expected one of `redact`, `ask`, `block`, or `off`"),
        ("result_filters.oversize = 'block'", "`oversize` needs `max_size`"),
        ("argument_filters.tools.run.injection = 'redact'", "use `block` or `ask`"),
        ("marks = ['private']", "expected one of `private_data`"),
        ("marks = ['private_data']", "no rule of the policy reads them"),
    ],
)
def test_a_mistake_in_the_config_is_explained(daemon, folder, settings, problem):
    (folder / "config.toml").write_text(entry("a", settings))
    checked = daemon.cli("config", "check", "--config", str(folder / "config.toml"), check=False)
    assert problem in checked.stdout + checked.stderr
