"""The Python client for sandboxd, which runs commands in disposable sandboxes that are called Runs.

    with sandboxd.Client() as client, client.create_run() as run:
        print(run.exec(["python3", "-c", "print(6*7)"]).stdout)

`Client`, `Run`, `Call`, `CodeContexts`, `Files`, `Watch`, `Forward` and `McpSession` block. Each has an
asyncio version whose name begins with `Async`.
"""

from sandboxd import errors, v1
from sandboxd._aio.call import AsyncCall
from sandboxd._aio.client import AsyncClient
from sandboxd._aio.code import AsyncCodeContexts
from sandboxd._aio.files import AsyncFiles
from sandboxd._aio.forward import AsyncForward
from sandboxd._aio.mcp import AsyncMcpSession, Tool, ToolEnding, ToolResult
from sandboxd._aio.run import AsyncRun
from sandboxd._aio.watch import AsyncWatch
from sandboxd._blocking import Call, Client, CodeContexts, Files, Forward, McpSession, Run, Watch
from sandboxd._execution import CodeError, CodeResult, Execution
from sandboxd._keys import stable_key, step
from sandboxd._options import (
    BuildOptions,
    CallOptions,
    ClientOptions,
    CodeOptions,
    Mount,
    RunOptions,
    Secret,
    Tmpfs,
    Volume,
)
from sandboxd._results import Chunk, Ending, Output, Result
from sandboxd.errors import Error

__all__ = [
    "AsyncCall",
    "AsyncClient",
    "AsyncCodeContexts",
    "AsyncFiles",
    "AsyncForward",
    "AsyncMcpSession",
    "AsyncRun",
    "AsyncWatch",
    "BuildOptions",
    "Call",
    "CallOptions",
    "Chunk",
    "Client",
    "ClientOptions",
    "CodeContexts",
    "CodeError",
    "CodeOptions",
    "CodeResult",
    "Ending",
    "Error",
    "Execution",
    "Files",
    "Forward",
    "McpSession",
    "Mount",
    "Output",
    "Result",
    "Run",
    "RunOptions",
    "Secret",
    "Tmpfs",
    "Tool",
    "ToolEnding",
    "ToolResult",
    "Volume",
    "Watch",
    "errors",
    "stable_key",
    "step",
    "v1",
]
