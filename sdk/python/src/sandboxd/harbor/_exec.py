"""Runs a command for Harbor, with the results that `docker compose exec` gives."""

import asyncio
import codecs
from typing import Unpack

from harbor.environments.base import ExecResult, OutputCallback

from sandboxd import AsyncCall, AsyncRun, CallOptions, Ending, Result, errors
from sandboxd._compose.retry import despite_rate_limit
from sandboxd._results import Output, OutputCollector

# Code in a Run decides how much it prints, and Harbor holds all of it in memory.
MAX_OUTPUT_BYTES = 64 << 20


async def execute(
    run: AsyncRun,
    argv: list[str],
    timeout_sec: int | None,
    on_output: OutputCallback | None,
    **options: Unpack[CallOptions],
) -> Result:
    """Runs `argv`, with its stderr in its stdout.

    The call is detached, so that a timeout or a cancellation only ends the wait, as in Docker. Killing the
    call would also kill the servers that an agent has started, which the verifier may go on to test.
    """
    call = await despite_rate_limit(lambda: run.start(argv, **(options | {"merge_stderr": True})))
    try:
        async with asyncio.timeout(timeout_sec or None) as limit:
            output = await _read(call, on_output)
    except TimeoutError:
        if not limit.expired():
            raise
        # Harbor's Docker environment raises this type with these words.
        raise RuntimeError(f"Command timed out after {timeout_sec} seconds") from None
    return Result(call.info, output, Output(b""), replayed=False)


def to_exec_result(result: Result) -> ExecResult:
    """Converts a result. Raises if the Run has died, which must not pass for a command that failed."""
    if result.ending is Ending.LOST:
        raise RuntimeError(f"sandboxd: {result.message}")
    output = f"sandboxd: {result.message}\n" if result.ending is Ending.FAILED_TO_START else result.stdout
    # A shell can outlive a child that was killed at the memory cap, and then has an exit code of its own.
    ending = result.call.result
    status = ending.exit_code if ending.HasField("exit_code") else result.status
    return ExecResult(stdout=output or None, stderr=None, return_code=status)


async def _read(call: AsyncCall, on_output: OutputCallback | None) -> Output:
    collector, decoder = OutputCollector(MAX_OUTPUT_BYTES), codecs.getincrementaldecoder("utf-8")("replace")
    while True:
        try:
            async for chunk in call:
                collector.add(chunk.data)
                if on_output and (text := decoder.decode(chunk.data)):
                    await on_output(text, "stdout")
            return collector.finish()
        except errors.OutputLost as gap:
            collector.skip(gap.missing_bytes)
