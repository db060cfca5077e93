"""Tests of marks and steps, with the example policy."""

from contextlib import closing

import grpc
import pytest

from filter_harness import APPROVER_CONFIG, TypedSession, call_count, decide, details, entry, reason, start
from harness import CHECKOUT, eventually

SERVERS = (
    entry("files", "marks = ['private_data']\ntool_marks.count = []")
    + entry("web", "tool_marks = { browse = ['untrusted_content'], send = ['sends_data'] }")
    + entry("fetch", "marks = ['untrusted_content', 'sends_data']")
)
HELD = "APPROVAL_REQUIRED"


def config(folder, settings=""):
    policy = folder / "policy.cedar"
    policy.write_text((CHECKOUT / "deploy/policy.cedar").read_text())
    return f"{APPROVER_CONFIG}policy.file = '{policy}'\n{settings}\n{SERVERS}"


@pytest.fixture
def daemon(start_daemon, folder):
    return start_daemon(config(folder))


def call(client, tool, step=None, **meta):
    """Each call has new arguments, because the example policy also asks about a repeated write."""
    meta |= {"sandboxd/step": step} if step else {}
    return client.call(tool, {"n": next(client.ids)}, _meta=meta)


def test_a_person_is_asked_before_the_third_mark_and_before_each_later_send(daemon, connect):
    files, web = start(connect, daemon, "files"), start(connect, daemon, "web")
    assert [reason(call(files, "read")), reason(call(web, "browse")), reason(call(web, "other"))] == [
        None
    ] * 3
    held = web.call("send")
    assert details(held)["sandboxd/rule"] == "third-mark" and call_count(web) == 2
    decide(daemon, held)
    assert reason(web.call("send")) is None
    assert [reason(call(web, "send")), reason(call(web, "browse")), reason(call(files, "read"))] == [
        HELD,
        None,
        None,
    ]


def test_a_misspelt_name_withholds_the_tool_that_it_was_meant_for(start_daemon, folder, connect):
    typos = entry(
        "typos", "tool_marks.sned = ['sends_data']\nargument_filters.tools.Browse.injection = 'block'"
    )
    client = start(connect, start_daemon(config(folder) + typos), "typos")
    for tool, name in [("send", "sned"), ("browse", "Browse")]:
        error = client.request("tools/call", {"name": tool, "arguments": {}})["error"]
        assert error["data"]["sandboxd/reason"] == "TOOL_WITHHELD" and f'"{name}"' in error["message"]
    assert reason(call(client, "read")) is None


def test_labelled_steps_are_separate_and_only_what_ran_leaves_a_mark(daemon, connect):
    files, web, fetch = (start(connect, daemon, name) for name in ("files", "web", "fetch"))
    assert reason(call(files, "read", "a")) is None
    assert [reason(call(fetch, "run", step)) for step in ("a", "b", None)] == [HELD, None, None]
    assert reason(call(files, "read", "b")) == HELD
    # Neither the held call nor a dry run has marked step "a" as having read untrusted content.
    assert reason(call(web, "browse", "a", **{"sandboxd/dry-run": True})) == "DRY_RUN"
    assert reason(call(web, "send", "a")) is None

    # A result that is replayed under its key marks the step that gets it.
    for step in ("c", "d"):
        files.call("read", _meta={"sandboxd/step": step, "sandboxd/idempotency-key": "k"})
    assert reason(call(fetch, "run", "d")) == HELD


def test_of_three_parallel_calls_one_is_held(daemon, connect):
    calls = [
        (start(connect, daemon, server), tool)
        for server, tool in [("files", "read"), ("web", "browse"), ("web", "send")]
    ]
    for step in map(str, range(10)):
        params = {"arguments": {"step": step}, "_meta": {"sandboxd/step": step}}
        started = [(client, client.start("tools/call", {"name": tool, **params})) for client, tool in calls]
        assert [reason(client.response(it)["result"]) for client, it in started].count(HELD) == 1


def test_parallel_calls_that_each_add_the_third_mark_are_all_held(daemon, connect):
    fetch, clients = start(connect, daemon, "fetch"), [start(connect, daemon, "files") for _ in range(3)]
    for step in map(str, range(10)):
        call(fetch, "run", step)
        params = {"name": "read", "arguments": {"step": step}, "_meta": {"sandboxd/step": step}}
        started = [(client, client.start("tools/call", params)) for client in clients]
        assert [reason(client.response(it)["result"]) for client, it in started] == [HELD] * 3


def test_resources_and_prompts_count_but_connecting_does_not(daemon, connect):
    files, fetch = start(connect, daemon, "files"), start(connect, daemon, "fetch")
    for method in ("tools/list", "resources/list"):
        fetch.result(method)
    files.result("resources/read", {"uri": "a:b"})
    prompt = {"name": "page", "arguments": {"url": "https://example.com"}}
    approval = decide(daemon, fetch.request("prompts/get", prompt))
    assert approval["target"] == "fetch/prompts/get" and "example.com" in approval["request_json"]
    fetch.result("prompts/get", prompt)
    assert reason(call(fetch, "run")) == HELD


def test_each_subject_has_its_own_steps(daemon):
    with closing(TypedSession(daemon, "files", subject="ann")) as files:
        files.call("read")
    with closing(TypedSession(daemon, "fetch", subject="bob")) as fetch:
        assert not fetch.call("run").is_error
    with (
        closing(TypedSession(daemon, "fetch", subject="ann")) as fetch,
        pytest.raises(grpc.RpcError, match="approval"),
    ):
        fetch.call("run")


def test_marks_survive_a_crash_of_the_daemon(daemon, connect):
    files = start(connect, daemon, "files")
    for step in ("a", None):
        call(files, "read", step)
    daemon.restart()
    fetch = start(connect, daemon, "fetch")
    assert [reason(call(fetch, "run", step)) for step in ("a", None, "b")] == [HELD, HELD, None]


def test_marks_without_a_label_last_until_their_sessions_have_ended(start_daemon, connect, folder):
    daemon = start_daemon(config(folder, "policy.step_ttl = 1"))
    files, fetch = start(connect, daemon, "files"), start(connect, daemon, "fetch")
    call(files, "read")
    dry_run = {"sandboxd/dry-run": True}
    # Another subject's step, which was marked later, expires first.
    with closing(TypedSession(daemon, "files", subject="ann")) as other:
        other.call("read")
    with closing(TypedSession(daemon, "fetch", subject="ann")) as other:

        def is_allowed():
            try:
                return other.call("run", dry_run=True)
            except grpc.RpcError:
                return None

        eventually(is_allowed)
    assert reason(call(fetch, "run", **dry_run)) == HELD
    files.close()
    eventually(lambda: reason(call(fetch, "run", **dry_run)) == "DRY_RUN")
