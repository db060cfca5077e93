"""Tests `run_code` through E2B's code interpreter SDK, on the Jupyter kernel of this machine's Python."""

import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b_code_interpreter import AsyncSandbox, NotFoundException, Sandbox, SandboxException, TimeoutException

from harness import eventually

SLOW_START = "import time; open('/tmp/starting', 'w'); time.sleep(600)"
DEFAULT_TEMPLATE = Path(__file__).parents[2] / "images/e2b"
# This stands in for E2B's package that reads a figure's data.
E2B_CHARTS = """
def chart_figure_to_dict(figure):
    return {"type": "unknown", "title": figure.axes[0].get_title(), "elements": []}
"""


@pytest.fixture
def sandbox(endpoint):
    return Sandbox.create(envs={"COLOR": "green"})


def test_code_keeps_its_state_and_reports_output_values_and_errors(sandbox):
    execution = sandbox.run_code("import sys; x = 41; print('out'); print('err', file=sys.stderr)")
    assert (execution.logs.stdout, execution.logs.stderr, execution.results) == (["out\n"], ["err\n"], [])
    execution = sandbox.run_code("x + 1")
    assert (execution.text, execution.execution_count, execution.error) == ("42", 2, None)

    error = sandbox.run_code("def divide():\n    return x / 0\ndivide()").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "return x / 0" in error.traceback

    # Code sees the sandbox's files and variables. An execution's own variables do not outlast it.
    sandbox.files.write("note.txt", "shared")
    assert sandbox.run_code("open('note.txt').read()").text == "shared"
    code = "import os; os.environ['COLOR']"
    assert [sandbox.run_code(code, envs=envs).text for envs in ({"COLOR": "red"}, None)] == ["red", "green"]

    # If the variables cannot be set, the code does not run.
    sandbox.run_code("os.putenv = None")
    assert sandbox.run_code("x = 0", envs={"NEW": "value"}).error.name == "TypeError"
    assert sandbox.run_code("x").text == "41"


def test_rich_results_arrive_in_the_sdks_fields(sandbox):
    for file in DEFAULT_TEMPLATE.glob("*.py"):
        sandbox.files.write(f".ipython/profile_default/startup/{file.name}", file.read_text())
    plot = "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.title('Sales'); plt.show()"
    [figure] = sandbox.run_code(plot).results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    assert (figure.is_main_result, figure.chart) == (False, None)
    sandbox.files.write("e2b_charts.py", E2B_CHARTS)
    [figure] = sandbox.run_code(f"import importlib; importlib.invalidate_caches(); {plot}").results
    assert figure.chart.title == "Sales"
    code = "from PIL import Image; image = Image.new('L', (2, 2)); image.show(); image.save('saved.png')"
    assert [bool(result.png) for result in sandbox.run_code(code).results] == [True, True]
    assert sandbox.files.read("saved.png", format="bytes").startswith(b"\x89PNG")

    [table] = sandbox.run_code("import pandas; pandas.DataFrame({'z': range(200), 7: 'a'})").results
    assert list(table.data.items()) == [("z", list(range(200))), ("7", ["a"] * 200)]
    assert "<table" in table.html and table.is_main_result and not table.extra

    assert sandbox.run_code("{'b': [1, None], 'a': 2**70}").results[0].json == {"b": [1, None], "a": 2**70}
    formats = {"text/markdown": "# a\nb", "image/svg+xml": "<svg/>", "application/x.custom+json": {"n": 1}}
    [shown] = sandbox.run_code(f"display({formats}, raw=True)").results
    assert (shown.markdown, shown.svg) == ("# a\nb", "<svg/>")
    assert shown.extra == {"application/x.custom+json": {"n": 1}}


def test_contexts_are_separate_and_can_be_restarted_and_removed(sandbox):
    context = sandbox.create_code_context(cwd="/tmp")
    assert (context.language, context.cwd) == ("python", "/tmp")
    assert sandbox.run_code("import os; x = 1; os.getcwd()", context=context).text == "/tmp"
    assert sandbox.run_code("x").error.name == "NameError"
    assert context.id in [listed.id for listed in sandbox.list_code_contexts()]
    assert sandbox.commands.list() == []

    sandbox.restart_code_context(context)
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    sandbox.remove_code_context(context)
    assert context.id not in [listed.id for listed in sandbox.list_code_contexts()]
    with pytest.raises(NotFoundException):
        sandbox.run_code("1", context=context)
    with pytest.raises(SandboxException, match="cobol"):
        sandbox.run_code("1", language="cobol")


def test_the_traffic_token_can_create_only_so_many_contexts(endpoint, sandbox):
    sandbox.create_code_context()
    # Copies of a context's description count as contexts, and need no kernels.
    copy = "mkdir $n; cp $first/context.json $n"
    sandbox.commands.run(f"cd /tmp/.sandboxd-code-*; first=$(ls); for n in $(seq 30); do {copy}; done")
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}

    def create(_):
        return endpoint.request(sandbox.get_host(49999), "POST", "/contexts", token, json={}).status_code

    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(create, range(3))) == [200, 429, 429]


def test_a_context_survives_a_timeout_and_a_restart_of_the_endpoint(start_endpoint):
    endpoint = start_endpoint()
    sandbox = Sandbox.create()
    sandbox.run_code("import time; x = 7")
    with pytest.raises(TimeoutException):
        sandbox.run_code("time.sleep(600)", timeout=1)
    endpoint.restart()
    assert Sandbox.connect(sandbox.sandbox_id).run_code("x", timeout=60).text == "7"


def test_a_denial_a_dead_kernel_and_a_killed_sandbox_are_each_explained(sandbox):
    execution = sandbox.run_code("import socket; socket.gethostbyname('denied.example.com')")
    assert '"denied.example.com" in the profile\'s `allow`' in "".join(execution.logs.stderr)
    assert sandbox.run_code("import os; os._exit(1)").error.name == "ContextRestarting"
    with pytest.raises(TimeoutException, match="sandbox was killed"):
        sandbox.run_code("import time; print('running'); time.sleep(600)", on_stdout=lambda _: sandbox.kill())


def test_a_sandbox_that_is_killed_while_its_kernel_starts_is_reported_as_killed(sandbox):
    sandbox.files.write(".ipython/profile_default/ipython_config.py", SLOW_START)
    with ThreadPoolExecutor() as pool:
        execution = pool.submit(sandbox.run_code, "1")
        eventually(lambda: sandbox.files.exists("/tmp/starting"))
        sandbox.kill()
        with pytest.raises(TimeoutException):
            execution.result()


def test_the_async_sdk_gets_output_while_the_code_still_runs(endpoint):
    async def main():
        sandbox = await AsyncSandbox.create()
        code = "import os, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.05)\n'done'"
        execution = await sandbox.run_code(code, on_stdout=lambda _: sandbox.files.write("go", ""))
        assert execution.text == "done"

    asyncio.run(asyncio.wait_for(main(), 120))
