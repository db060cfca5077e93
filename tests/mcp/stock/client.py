"""Calls tools with the official Python client.

Usage: client.py SERVERS
SERVERS is a JSON object with the command line of each server. Each line of stdin is a JSON array of a server,
a tool and its arguments, and is answered with a line that has the result.
"""

import json
import os
import sys
from contextlib import AsyncExitStack

import anyio
from mcp import Client, StdioServerParameters


async def main(servers):
    async with AsyncExitStack() as stack:
        clients = {}
        for name, (program, *arguments) in servers.items():
            server = StdioServerParameters(command=program, args=arguments, env=dict(os.environ))
            clients[name] = await stack.enter_async_context(Client(server))
        while line := await anyio.to_thread.run_sync(sys.stdin.readline):
            name, tool, arguments = json.loads(line)
            result = await clients[name].call_tool(tool, arguments)
            print(result.model_dump_json(by_alias=True), flush=True)


anyio.run(main, json.loads(sys.argv[1]))
