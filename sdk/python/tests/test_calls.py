"""Tests of running commands: endings, output, stdin, signals, idempotency keys and errors."""

import asyncio
import copy
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import sandboxd
from harness import SLOWDOWN, eventually
from sandboxd import Ending, errors


def test_a_list_runs_as_it_is_and_a_string_in_a_shell(run):
    assert run.exec(["echo", "$A"], env={"A": "b"}).stdout == "$A\n"
    result = run.exec("echo $A; pwd; whoami >&2; exit 3", env={"A": "b"}, workdir="/tmp", user="root")
    assert (result.stdout, result.stderr, result.exit_code, result.ok) == ("b\n/tmp\n", "root\n", 3, False)


def test_every_ending_is_a_result(run):
    results = [
        run.exec("kill -USR1 $$"),
        run.exec("sleep 60", timeout=0.2),
        run.exec(["absent"]),
        run.exec(["/etc/passwd"]),
    ]
    assert [(result.ending, result.exit_code, result.status) for result in results] == [
        (Ending.SIGNALED, None, 138),
        (Ending.TIMED_OUT, None, 124),
        (Ending.FAILED_TO_START, None, 127),
        (Ending.FAILED_TO_START, None, 126),
    ]
    with pytest.raises(errors.CallFailed, match=r"status 1.*\\x1b\[2J") as failure:
        run.exec(r"printf '\033[2J' >&2; exit 1").check()
    assert failure.value.result.exit_code == 1


@pytest.mark.parametrize(("size", "missing"), [(1000, 0), (1001, 1), (3_000_000, 2_999_000)])
def test_output_over_the_limit_is_head_and_tail(run, size, missing):
    result = run.exec(f"printf A; head -c {size - 2} /dev/zero; printf Z", max_output=1000)
    assert (result.raw_stdout.data, result.raw_stdout.missing_bytes) == (b"A" + bytes(998) + b"Z", missing)
    assert result.truncated == (f"[{missing} bytes are left out]" in result.stdout) == bool(missing)


def test_raw_stdout_and_raw_stderr_are_bytes(run):
    result = run.exec(r"printf 'a\377\0'; printf '\376' >&2")
    assert isinstance(result.raw_stdout, bytes) and isinstance(result.raw_stderr, bytes)
    assert (result.raw_stdout, result.raw_stderr) == (b"a\xff\0", b"\xfe")
    assert run.exec(["cat"], stdin=result.raw_stdout).raw_stdout == b"a\xff\0"


def test_cut_output_is_bytes_and_keeps_its_gap_when_copied():
    original = sandboxd.Output(b"ab", 5, b"z")
    for output in original, pickle.loads(pickle.dumps(original)), copy.deepcopy(original):
        assert (output, output.head, output.missing_bytes, output.tail) == (b"abz", b"ab", 5, b"z")
        assert output.text == "ab\n[5 bytes are left out]\nz"


def test_stdin_of_any_size_arrives_and_need_not_be_read(run):
    data = bytes(range(256)) * 20_000
    assert run.exec(["cat"], stdin=data).raw_stdout.data == data
    assert run.exec(["head", "-c", "3"], stdin=data).check().raw_stdout.data == data[:3]


def test_a_stream_takes_input_and_signals_as_it_goes(run):
    with run.stream(
        "trap 'echo usr1; exit 7' USR1; read line; echo got $line; sleep 60 & wait", open_stdin=True
    ) as call:
        call.write("it\n")
        assert next(iter(call)).data == b"got it\n"
        call.signal(signal.SIGUSR1)
        result = call.wait()
    assert (result.stdout, result.exit_code) == ("usr1\n", 7)


def test_a_terminal_can_be_resized(run):
    with run.stream("read line; stty size", terminal=(10, 20)) as call:
        call.resize(30, 40)
        call.write("\n")
        assert call.wait().stdout.split() == ["30", "40"]


def test_leaving_a_stream_kills_its_command(run):
    with run.stream("yes") as call:
        next(iter(call))
    assert run.get_call(call.id).wait().ending is Ending.CANCELED


def test_a_detached_call_does_not_wait_for_a_reader_that_has_left(run):
    call = run.start(
        "echo ready; read line; head -c 20000000 /dev/zero; touch done; sleep 600", open_stdin=True
    )
    for chunk in call:
        assert chunk.data == b"ready\n"
        break
    run.get_call(call.id).write("\n")
    eventually(lambda: run.exec("test -e done").ok)
    stdout, _ = call.output_so_far(max_output=100)
    assert stdout.head.startswith(b"ready") and stdout.missing_bytes > 19_000_000


def test_two_handles_can_write_and_a_new_reader_replaces_an_idle_one(run):
    call = run.start("echo ready; cat; head -c 4000000 /dev/zero", open_stdin=True)
    idle = iter(call)
    next(idle)
    run.get_call(call.id).write("one ")
    call.write("two", close=True)
    assert call.wait().raw_stdout.data == b"one two" + bytes(4000000)


def test_a_script_still_starts_when_its_session_has_lost_its_path(run):
    run.exec("export PATH=/nowhere", session="s")
    assert run.exec("echo $PATH", session="s").stdout == "/nowhere\n"


def test_closing_the_client_cancels_a_call_whose_stdin_it_was_still_sending(run):
    with sandboxd.Client() as client:
        call = client.get_run(run.id).start("sleep 600", stdin=bytes(3 << 20))
    assert run.get_call(call.id).wait().ending is Ending.CANCELED


def test_a_gap_in_the_output_raises_once_and_iteration_continues_after_it(run):
    call = run.start("printf A; head -c 100000 /dev/zero; printf Z", kept_output=2)
    eventually(lambda: run.get_call(call.id).info.HasField("result"))
    seen = []
    with pytest.raises(errors.OutputLost) as gap:
        seen.extend(chunk.data for chunk in call)
    assert (seen, gap.value.missing_bytes, [chunk.data for chunk in call]) == ([b"A"], 100000, [b"Z"])


def test_a_stable_key_gives_the_first_result_even_after_the_run_is_gone(client):
    with client.create_run() as run:
        key = sandboxd.stable_key(run.id, 1, "call_1")
        first = run.exec("cat /proc/sys/kernel/random/uuid", key=key)
        with pytest.raises(errors.KeyReused):
            run.exec("true", key=key)
    again = run.exec("cat /proc/sys/kernel/random/uuid", key=key)
    assert (first.replayed, again.replayed, again.stdout) == (False, True, first.stdout)


def test_a_stable_key_never_changes_and_encodes_its_parts_unambiguously():
    assert (
        sandboxd.stable_key("a", 1, "b")
        == "step-6996460d845ca91664c8a8756b0241602ff71890a840a1d454de17128e60010f"
    )
    assert sandboxd.stable_key("a", "1,", "b") != sandboxd.stable_key("a", "1", ",b")


def test_a_refusal_is_typed_and_survives_pickling(run):
    with pytest.raises(errors.InvalidArgument) as refusal:
        run.exec(["echo", "\0"])
    error = pickle.loads(pickle.dumps(refusal.value))
    assert (error.reason, error.field, str(error)) == ("INVALID_FIELD", "command.argv[1]", str(refusal.value))
    with pytest.raises(TypeError, match="no option cwd"):
        run.exec("true", cwd="/")


def test_a_dry_run_checks_and_starts_nothing(run):
    run.dry_run("true")
    with pytest.raises(errors.InvalidArgument):
        run.dry_run("true", timeout=0)
    assert run.list_calls() == []


def test_a_step_is_in_the_audit_log(daemon, run):
    with sandboxd.step("plan-7"):
        run.exec("true")
    eventually(lambda: "plan-7" in daemon.cli("audit", "--json").stdout)


async def test_threads_and_tasks_call_side_by_side(run):
    async with sandboxd.AsyncClient() as client:
        async_run, count = await client.get_run(run.id), 40 // SLOWDOWN
        with ThreadPoolExecutor(8) as pool:
            blocking = pool.map(lambda number: run.exec(f"echo {number}"), range(count))
            results = await asyncio.gather(*(async_run.exec(f"echo {number}") for number in range(count)))
        assert [int(result.stdout) for result in [*blocking, *results]] == [*range(count)] * 2


@pytest.mark.parametrize("name", ["Call", "Client", "Files", "Forward", "McpSession", "Run"])
def test_a_blocking_class_has_every_method_of_its_async_class(name):
    public = {method for method in dir(getattr(sandboxd, f"Async{name}")) if not method.startswith("_")}
    assert public and public <= set(dir(getattr(sandboxd, name)))
