"""Tests commands and terminals through E2B's Python SDK, and Connect's framing through plain HTTP."""

import asyncio
import base64
import json
import struct

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxException,
    TimeoutException,
)

from harness import eventually

NUMBERS = "".join(f"{number}\n" for number in range(1, 1_000_001))


def read_until(handle, text):
    """Reads a command's output until it contains `text`, and returns that output."""
    seen = ""
    for stdout, _, pty in handle:
        seen += stdout or (pty or b"").decode()
        if text in seen:
            return seen
    raise AssertionError(f"the command ended after {seen!r}")


def envelope(message):
    data = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(data)) + data


def stream_rpc(endpoint, sandbox, method, body, headers=None):
    """Yields the messages of a streaming RPC's response. The last one is its outcome."""
    headers = {
        "Content-Type": "application/connect+json",
        "E2b-Sandbox-Id": sandbox.sandbox_id,
        "E2b-Sandbox-Port": "49983",
        "X-Access-Token": sandbox._envd_access_token,
        **(headers or {}),
    }
    url, unread = f"{endpoint.url}/process.Process/{method}", b""
    with httpx.stream("POST", url, content=body, headers=headers, timeout=60) as response:
        for chunk in response.iter_bytes():
            unread += chunk
            while len(unread) >= (end := 5 + int.from_bytes(unread[1:5], "big")):
                yield json.loads(unread[5:end])
                unread = unread[end:]


def test_a_command_gives_its_output_and_its_exit_code(sandbox):
    result = sandbox.commands.run("echo out; echo err >&2")
    assert (result.stdout, result.stderr, result.exit_code, result.error) == ("out\n", "err\n", 0, None)
    with pytest.raises(CommandExitException) as failed:
        sandbox.commands.run("echo partial; exit 3")
    assert (failed.value.stdout, failed.value.exit_code) == ("partial\n", 3)
    assert failed.value.error == "exit status 3"


def test_a_command_takes_a_user_a_folder_and_variables(endpoint):
    sandbox = Sandbox.create(envs={"A": "sandbox", "B": "sandbox"})
    script = 'echo "$(whoami) $PWD $A $B"'
    assert sandbox.commands.run(script).stdout == "user /home/user sandbox sandbox\n"
    result = sandbox.commands.run(script, user="root", cwd="/tmp", envs={"B": "command"})
    assert result.stdout == "root /tmp sandbox command\n"
    sandbox.files.make_dir("sub")
    assert {sandbox.commands.run("pwd", cwd=cwd).stdout for cwd in ("sub", "~/sub")} == {"/home/user/sub\n"}
    with pytest.raises(InvalidArgumentException, match="/missing"):
        sandbox.commands.run("true", cwd="/missing")
    with pytest.raises(AuthenticationException, match="mallory"):
        sandbox.commands.run("true", user="mallory")


def test_a_reader_that_falls_behind_loses_no_output(sandbox):
    # This is far more than the Run keeps for a later reader.
    handle = sandbox.commands.run("touch started; seq 1000000", background=True, timeout=0)
    eventually(lambda: sandbox.files.exists("started"))
    assert handle.wait().stdout == NUMBERS


def test_a_command_whose_client_has_gone_does_not_block(sandbox):
    handle = sandbox.commands.run("read; head -c 100M /dev/zero; touch done", background=True, stdin=True)
    handle.disconnect()
    sandbox.commands.send_stdin(handle.pid, "\n")
    eventually(lambda: sandbox.files.exists("done"))


def test_stdin_is_written_and_closed(sandbox):
    handle = sandbox.commands.run("wc -c", background=True, stdin=True)
    handle.send_stdin(b"\xff" * 5_000_000)
    handle.close_stdin()
    assert handle.wait().stdout == "5000000\n"
    handle = sandbox.commands.run("sleep 60", background=True)
    with pytest.raises(SandboxException, match="stdin is closed"):
        handle.send_stdin("lost")


def test_a_background_command_is_listed_and_killed_by_its_real_pid(sandbox):
    script = "echo $$; sleep 60"
    handle = sandbox.commands.run(script, background=True, cwd="/tmp")
    assert read_until(handle, "\n") == f"{handle.pid}\n"
    listed = [(process.pid, process.cmd, process.args, process.cwd) for process in sandbox.commands.list()]
    assert listed == [(handle.pid, "/bin/bash", ["-l", "-c", script], "/tmp")]
    other_reader = sandbox.commands.connect(handle.pid)

    assert handle.kill()
    assert sandbox.commands.list() == []
    with pytest.raises(CommandExitException) as killed:
        other_reader.wait()
    assert (killed.value.exit_code, killed.value.error) == (-1, "signal: killed")
    assert not handle.kill()
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(handle.pid)


def test_a_command_ends_once_its_children_have_closed_its_output(sandbox):
    children = "(while kill -0 $$ 2>/dev/null; do sleep 0.05; done; sleep 0.2; echo late; echo error >&2) &"
    with pytest.raises(CommandExitException) as ended:
        sandbox.commands.run(f"{children} echo early; exit 3")
    assert (ended.value.stdout, ended.value.stderr, ended.value.exit_code) == ("early\nlate\n", "error\n", 3)
    pid = sandbox.commands.run("sleep 600 &>/dev/null & echo $!").stdout
    sandbox.commands.run(f"kill {pid}")
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 600 &", timeout=1)


def test_kill_ends_a_command_whose_child_keeps_the_output_open_in_another_group(sandbox):
    child = 'while kill -0 "$0" 2>/dev/null; do sleep 0.05; done; echo alone; sleep 600'
    handle = sandbox.commands.run(f"setsid sh -c '{child}' $$ &", background=True)
    assert read_until(handle, "\n") == "alone\n"
    assert [process.pid for process in sandbox.commands.list()] == [handle.pid]
    assert handle.kill()
    assert sandbox.commands.list() == []


def test_a_command_outlives_the_endpoint_and_a_new_reader_gets_only_new_output(start_endpoint):
    endpoint = start_endpoint()
    sandbox = Sandbox.create()
    handle = sandbox.commands.run("echo before; cat", background=True, stdin=True)
    read_until(handle, "before\n")
    endpoint.restart()

    handle = Sandbox.connect(sandbox.sandbox_id).commands.connect(handle.pid)
    handle.send_stdin("after\n")
    handle.close_stdin()
    assert handle.wait().stdout == "after\n"


def test_a_reader_keeps_its_place_while_the_daemon_restarts(start_daemon, start_endpoint):
    daemon = start_daemon()
    start_endpoint(daemon)
    sandbox = Sandbox.create()
    script = "echo before; until [ -e go ]; do sleep 0.05; done; echo after"
    handle = sandbox.commands.run(script, background=True)
    read_until(handle, "before\n")
    daemon.restart()
    sandbox.files.write("go", "")
    assert handle.wait().stdout == "before\nafter\n"


def test_the_timeout_kills_a_command_even_if_its_client_has_gone(sandbox):
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 600", timeout=1)
    sandbox.commands.run("sleep 600", background=True, timeout=2).disconnect()
    eventually(lambda: sandbox.commands.list() == [])


def test_a_timeout_is_reported_after_the_process_is_dead_and_its_denials_are_explained(endpoint, sandbox):
    start = {"process": {"cmd": "bash", "args": ["-c", "echo > /dev/tcp/denied.example.com/443; sleep 600"]}}
    *events, outcome = stream_rpc(endpoint, sandbox, "Start", envelope(start), {"Connect-Timeout-Ms": "3000"})
    assert outcome["error"]["code"] == "deadline_exceeded" and "were killed" in outcome["error"]["message"]
    assert sandbox.commands.list() == []
    assert base64.b64decode(events[-1]["event"]["data"]["stderr"]).startswith(b"sandboxd: denied")


def test_a_timeout_of_zero_means_none_and_not_the_profiles(sandbox, client):
    for timeout in 0, 600:
        sandbox.commands.run("sleep 600", background=True, timeout=timeout)
    calls = client.get_run(sandbox.sandbox_id).list_calls()
    assert [call.HasField("timeout") for call in calls] == [False, True]
    assert 590 < calls[1].timeout.seconds <= 600


def test_killing_the_sandbox_ends_a_waiting_command_with_that_reason(sandbox):
    handle = sandbox.commands.run("sleep 600", background=True)
    sandbox.kill()
    with pytest.raises(TimeoutException, match="sandbox was killed"):
        handle.wait()
    assert not sandbox.is_running()


def test_a_denied_connection_is_explained_in_stderr(sandbox):
    with pytest.raises(CommandExitException) as failed:
        sandbox.commands.run("echo > /dev/tcp/denied.example.com/443")
    explanation = failed.value.stderr.splitlines()[-1]
    assert explanation.startswith("sandboxd: denied") and '"denied.example.com"' in explanation


def test_a_hint_names_a_setting_of_the_sdk_or_the_profile(endpoint):
    sandbox = Sandbox.create(memory_mb=64)
    for script, advice in [
        ("echo > /dev/tcp/127.0.0.1/5432", "`host_ports = [5432]` in the profile"),
        ("head -c 256M /dev/zero | tail | wc -c; exit 1", "`memory_mb`, or `memory` in the profile"),
    ]:
        with pytest.raises(CommandExitException) as failed:
            sandbox.commands.run(script)
        assert advice in failed.value.stderr and "`--" not in failed.value.stderr


def test_a_terminal_is_resized_and_connected_to_again(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), envs={"GREETING": "hello"})
    sandbox.pty.send_stdin(terminal.pid, b"stty size\n")
    read_until(terminal, "24 80")
    terminal.disconnect()
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))

    terminal, output = sandbox.pty.connect(terminal.pid), []
    with pytest.raises(InvalidArgumentException, match="has a terminal"):
        sandbox.commands.send_stdin(terminal.pid, "wrong channel")
    sandbox.pty.send_stdin(terminal.pid, b"echo $GREETING $(stty size); exit\n")
    assert terminal.wait(on_pty=output.append).exit_code == 0
    assert b"hello 30 100" in b"".join(output)


def test_the_async_sdk_streams_output_while_the_command_runs(endpoint):
    async def main():
        sandbox, lines = await AsyncSandbox.create(), asyncio.Queue()
        handle = await sandbox.commands.run("cat", background=True, stdin=True, on_stdout=lines.put_nowait)
        await handle.send_stdin("ping\n")
        assert await lines.get() == "ping\n"
        await handle.close_stdin()
        assert (await handle.wait()).exit_code == 0

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_tagged_process_gets_keepalives_and_a_stream_of_input(endpoint, sandbox):
    start = {"process": {"cmd": "head", "args": ["-c", "4"]}, "tag": "reader"}
    events = stream_rpc(endpoint, sandbox, "Start", envelope(start), {"Keepalive-Ping-Interval": "1"})
    assert next(events)["event"]["start"]["pid"] > 1
    assert next(events) == {"event": {"keepalive": {}}}
    assert [process.tag for process in sandbox.commands.list()] == ["reader"]

    data = {"data": {"input": {"stdin": base64.b64encode(b"ab").decode()}}}
    messages = [{"start": {"process": {"tag": "reader"}}}, data, {"keepalive": {}}, data]
    assert list(stream_rpc(endpoint, sandbox, "StreamInput", b"".join(map(envelope, messages)))) == [{}, {}]
    *events, end, outcome = events
    output = b"".join(base64.b64decode(event["event"].get("data", {}).get("stdout", "")) for event in events)
    assert (output, end["event"]["end"]["exitCode"], outcome) == (b"abab", 0, {})


def test_a_malformed_or_oversized_message_is_refused(endpoint, sandbox):
    for body, code, cause in [
        (struct.pack(">BI", 0, 1 << 30), "invalid_argument", "up to 16 MiB"),
        (envelope({"process": {"cmd": "true"}})[:-1], "invalid_argument", "middle of a message"),
        (envelope({"process": {}}), "invalid_argument", "missing field `cmd`"),
        (b"", "invalid_argument", "no message"),
        (struct.pack(">BI", 1, 0), "unimplemented", "compressed"),
    ]:
        [outcome] = stream_rpc(endpoint, sandbox, "Start", body)
        assert outcome["error"]["code"] == code and cause in outcome["error"]["message"]
