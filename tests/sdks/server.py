"""A server built on the official Python SDK. It speaks the 2026-07-28 revision if the client supports it."""

import anyio
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("counter", instructions="It counts.")


@server.tool()
def add(first: int, second: int) -> int:
    return first + second


@server.tool()
async def count(steps: int, context: Context) -> str:
    for step in range(1, steps + 1):
        await context.report_progress(step, steps)
        await anyio.sleep(0.5)
    return "counted"


@server.resource("note://first")
def note() -> str:
    return "noted"


@server.prompt()
def greet() -> str:
    return "Hello"


server.run()
