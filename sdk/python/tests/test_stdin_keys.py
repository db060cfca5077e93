"""Tests that an idempotency key of the caller's covers all of a command's stdin."""

import pytest

import sandboxd
from sandboxd import errors

SCRIPT = "cksum; cat /proc/sys/kernel/random/uuid"


def test_a_key_covers_stdin_of_any_size_even_once_its_run_is_gone(daemon, run):
    stdin = b"x" * (3 << 20)
    first = run.exec(SCRIPT, stdin=stdin, key="k").check()
    for change in daemon.restart, run.destroy:
        change()
        for other in stdin[:-1], stdin[:-1] + b"!", stdin + b"!":
            for send in run.exec, run.start:
                with pytest.raises(errors.KeyReused):
                    send(SCRIPT, stdin=other, key="k")
        again = run.exec(SCRIPT, stdin=stdin, key="k")
        assert (again.replayed, again.stdout) == (True, first.stdout)


def test_a_key_covers_what_is_written_after_the_start(run):
    def attempt(*parts, close=True):
        with run.stream(SCRIPT, open_stdin=True, key="k") as call:
            for part in parts:
                call.write(part)
            call.write(close=close)
            return call.wait().stdout

    first = attempt("one", "two")
    assert attempt("on", "etwo") == first
    for parts in ["one", "TWO"], ["one"], [], ["one", "two", "three"]:
        with pytest.raises(errors.KeyReused):
            attempt(*parts)
    with pytest.raises(errors.KeyReused):
        attempt("ONE", close=False)


def test_a_repeat_with_other_stdin_leaves_the_first_call_running(run):
    with run.stream(["cat"], open_stdin=True, key="k") as first:
        first.write("one")
        with pytest.raises(errors.KeyReused), run.stream(["cat"], open_stdin=True, key="k") as second:
            second.write("two")
        first.write("!", close=True)
        assert first.wait().check().stdout == "one!"


def test_handles_that_take_turns_writing_to_a_keyed_call_lose_no_bytes(run: sandboxd.Run) -> None:
    call_id = run.start(["cat"], open_stdin=True, key="k").id
    first, second = run.get_call(call_id), run.get_call(call_id)
    first.write("a\n")
    second.write("bbbbbb\n")
    first.write("c\n")
    run.get_call(call_id).write(close=True)
    assert first.wait().check().stdout == "a\nbbbbbb\nc\n"
