"""An OpenAI agent that does a task in an E2B sandbox, with a scripted model.

test_frameworks.py runs this in the environment that has OpenAI Agents. The argument is the type of sandbox.
The program prints the results of the agent's tools and its answer, as JSON.
"""

import asyncio
import json
import sys

from agents import RunConfig, Runner, ToolCallOutputItem
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call

COMMANDS = [
    {"cmd": "python3 -c 'print(sum(map(int, open(\"numbers.txt\"))))' > total.txt"},
    {"cmd": 'echo "total=$(cat total.txt) user=$(whoami)"'},
    # The framework types this into a shell, and waits until that shell has ended.
    {"cmd": "test -t 0 && echo terminal=$((6 * 7)); kill -KILL $PPID", "tty": True},
]


async def main(sandbox_type):
    steps = [
        [function_call("exec_command", {**command, "yield_time_ms": 30_000}, call_id=str(index))]
        for index, command in enumerate(COMMANDS)
    ]
    agent = SandboxAgent(
        name="adder",
        model=ScriptedModel([*steps, [assistant_message("done")]]),
        default_manifest=Manifest(entries={"numbers.txt": File(content=b"19\n23\n")}),
        capabilities=[Shell()],
    )
    sandbox = SandboxRunConfig(client=E2BSandboxClient(), options=E2BSandboxClientOptions(sandbox_type))
    config = RunConfig(sandbox=sandbox, tracing_disabled=True)
    result = await Runner.run(agent, "Add the numbers in numbers.txt.", run_config=config)
    outputs = [item.output for item in result.new_items if isinstance(item, ToolCallOutputItem)]
    print(json.dumps([*outputs, result.final_output]))


asyncio.run(main(sys.argv[1]))
