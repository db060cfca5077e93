"""Tests of `run_code` on a Jupyter kernel."""

import pytest

import sandboxd
from harness import BACKEND, SLOWDOWN

IMAGE = "host" if BACKEND == "jail" else "tools"
TIMEOUT = 120 * SLOWDOWN
RICH = """
import sys, pandas
from IPython.display import display
print("out"); print("err", file=sys.stderr)
display({"image/png": "iVBORw0KGgo="}, raw=True)
pandas.DataFrame({"answer": [x]})
"""


def test_code_keeps_its_variables_and_returns_rich_results(client):
    with client.create_run(image=IMAGE, memory="1G") as run:
        assert run.run_code("x = 6 * 7; x", timeout=TIMEOUT).text == "42"

        seen = []
        execution = run.run_code(RICH, timeout=TIMEOUT, on_stdout=seen.append, on_result=seen.append)
        assert (execution.ok, execution.stdout, execution.stderr) == (True, "out\n", "err\n")
        image, table = execution.results
        assert (image.png, image.table, image.is_main) == (b"\x89PNG\r\n\x1a\n", None, False)
        assert table.table[0]["answer"] == 42 and "<table" in table.html
        assert ("".join(seen[:-2]), seen[-2:]) == ("out\n", execution.results)

        failed = run.run_code("1 / 0")
        assert (
            not failed.ok and failed.error.name == "ZeroDivisionError" and "1 / 0" in failed.error.traceback
        )
        cut = run.run_code("print('a' * 5000); 'b' * 5000", max_output=100)
        assert cut.truncated and "4901 bytes are left out" in cut.stdout and not cut.results


async def test_a_context_has_its_own_variables_and_a_callback_can_interrupt_it(daemon):
    async with sandboxd.AsyncClient() as client, client.create_run(image=IMAGE) as run:
        context = await run.code_contexts.create(workdir="/tmp")
        assert await run.code_contexts.list() == [context]

        async def stop(text):
            # A callback may send requests of its own.
            await run.refresh()
            raise LookupError(text)

        code = "import os, time; x = os.environ['A']; print(os.getcwd(), flush=True); time.sleep(3000)"
        with pytest.raises(LookupError, match="/tmp"):
            await run.run_code(code, context=context, env={"A": "set"}, timeout=TIMEOUT, on_stdout=stop)
        assert (await run.run_code("x", context=context.id)).text == "'set'"

        await run.code_contexts.restart(context)
        assert (await run.run_code("x", context=context, timeout=TIMEOUT)).error.name == "NameError"
        await run.code_contexts.delete(context)
        assert await run.code_contexts.list() == []
