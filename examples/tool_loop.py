"""An agent's tool loop. A script stands in for the model, so the example needs no API key."""

from collections.abc import Generator
from dataclasses import dataclass

import sandboxd


@dataclass
class ToolCall:
    id: str
    command: str


def scripted_model() -> Generator[ToolCall | str, str, None]:
    """Yields the next tool call or the final answer, and receives the result of each tool call."""
    tool_output = yield ToolCall("call_1", "echo 'prnt(6 * 7)' >answer.py && python3 answer.py")
    if "NameError" in tool_output:
        tool_output = yield ToolCall("call_2", "sed -i s/prnt/print/ answer.py && python3 answer.py")
    yield f"The answer is {tool_output.split()[0]}."


def use_tool(run: sandboxd.Run, step: int, call: ToolCall) -> str:
    # With this key, a harness that crashes and repeats the step gets the first result, and nothing runs
    # twice.
    key = sandboxd.stable_key(run.id, step, call.id)
    with sandboxd.step(step):
        result = run.exec(call.command, key=key, session="agent", merge_stderr=True, max_output="16K")
    return f"{result.stdout}[{result.message}]"


with sandboxd.Client() as client, client.create_run(ttl=600) as run:
    model = scripted_model()
    step, reply = 1, next(model)
    while isinstance(reply, ToolCall):
        tool_output = use_tool(run, step, reply)
        print(f"$ {reply.command}\n{tool_output}")
        step, reply = step + 1, model.send(tool_output)
    print(reply)
