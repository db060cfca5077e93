"""An agent's tool loop. The model is a script, so this needs no account anywhere."""

from collections.abc import Generator
from dataclasses import dataclass

import sandboxd


@dataclass
class ToolCall:
    id: str
    command: str


def scripted_model() -> Generator[ToolCall | str, str, None]:
    """Is sent each tool's result, and gives the next call or its final answer."""
    seen = yield ToolCall("call_1", "echo 'prnt(6 * 7)' >answer.py && python3 answer.py")
    if "NameError" in seen:
        seen = yield ToolCall("call_2", "sed -i s/prnt/print/ answer.py && python3 answer.py")
    yield f"The answer is {seen.split()[0]}."


def use_tool(run: sandboxd.Run, step: int, call: ToolCall) -> str:
    # With this key, a harness that crashes and takes the step again gets the first result.
    key = sandboxd.stable_key(run.id, step, call.id)
    with sandboxd.step(step):
        result = run.exec(call.command, key=key, session="agent", merge_stderr=True, max_output="16K")
    return f"{result.stdout}[{result.message}]"


with sandboxd.Client() as client, client.create_run(ttl=600) as run:
    model = scripted_model()
    step, turn = 1, next(model)
    while isinstance(turn, ToolCall):
        seen = use_tool(run, step, turn)
        print(f"$ {turn.command}\n{seen}")
        step, turn = step + 1, model.send(seen)
    print(turn)
