"""Prints everything that the official Python client learns from a server.

Usage: client.py CALLS COMMAND...
CALLS is a JSON array of [tool, arguments] pairs, and COMMAND starts the server.
"""

import json
import os
import sys

import anyio
from mcp import Client, MCPError, StdioServerParameters, types


def show(name, value):
    print(name, value.model_dump_json(by_alias=True) if hasattr(value, "model_dump_json") else value)


async def sample(*_):
    content = types.TextContent(type="text", text="sampled")
    return types.CreateMessageResult(role="assistant", content=content, model="scripted")


async def elicit(*_):
    return types.ElicitResult(action="accept", content={"name": "elicited"})


async def call(client, tool, arguments):
    steps = []

    async def on_progress(progress, *_):
        steps.append(progress)

    try:
        show(tool, await client.call_tool(tool, arguments, progress_callback=on_progress))
    except MCPError as error:
        show(tool, error)
    # The last progress notification races the result, with or without sandboxd, so only the first is shown.
    show("first progress", steps[:1])


async def main(calls, program, *arguments):
    server = StdioServerParameters(command=program, args=list(arguments), env=dict(os.environ))
    async with Client(server, sampling_callback=sample, elicitation_callback=elicit) as client:
        for name in ["protocol_version", "server_info", "server_capabilities", "instructions"]:
            show(name, getattr(client, name))
        show("tools", await client.list_tools())
        for tool, tool_arguments in json.loads(calls):
            await call(client, tool, tool_arguments)
        if client.server_capabilities.resources:
            show("resources", listed := await client.list_resources())
            for resource in listed.resources[:1]:
                show("resource", await client.read_resource(str(resource.uri)))
        if client.server_capabilities.prompts:
            show("prompts", listed := await client.list_prompts())
            for prompt in listed.prompts[:1]:
                show("prompt", await client.get_prompt(prompt.name))


anyio.run(main, *sys.argv[1:])
