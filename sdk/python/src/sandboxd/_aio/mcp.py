"""`AsyncMcpSession`, which calls the tools of an MCP server that the operator has configured."""

import asyncio
import enum
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any, TypeVar

from sandboxd import errors, v1
from sandboxd._aio.connection import Connection, Headers
from sandboxd._aio.fleet import MCP_HOME_HEADER
from sandboxd._aio.tasks import Resource, run_shielded
from sandboxd._arguments import Seconds, optional, to_duration, to_flag, to_text, wrong_type

T = TypeVar("T")


def _parse_json(text: str) -> Any:
    """Parses JSON from a server. A very long integer becomes a float.

    Python raises an error for an integer with thousands of digits, and a server must not be able to crash its
    caller that way.
    """
    return json.loads(text, parse_int=lambda digits: int(digits) if len(digits) < 600 else float(digits))


def _to_json(arguments: object) -> str:
    """Encodes the arguments of a tool call. A `Path` in them becomes its text."""
    if not isinstance(arguments, Mapping | None):
        raise wrong_type("arguments", "a dict", arguments, is_secret=True)

    def encode_path(value: object) -> str:
        if not isinstance(value, PurePath):
            raise wrong_type("arguments", "only JSON values and Paths", value, is_secret=True)
        return value.as_posix()

    try:
        return json.dumps(dict(arguments or {}), allow_nan=False, default=encode_path)
    except ValueError as error:
        raise ValueError(f"arguments: {error}") from None


@dataclass(frozen=True)
class Tool:
    """A tool that an MCP server offers."""

    name: str
    definition: dict[str, Any]
    """The tool's definition as the server sent it, including `description` and `inputSchema`."""


class ToolEnding(enum.StrEnum):
    """How a tool call ended."""

    RESULT = "result"
    """The server returned a result, which may say that the tool failed."""
    ERROR = "error"
    """The server returned a JSON-RPC error."""
    TIMED_OUT = "timed_out"
    """The server did not answer in time. The outcome is unknown."""
    LOST = "lost"
    """The server ended, or its answer was unusable. The outcome is unknown."""
    INPUT_REQUIRED = "input_required"
    """The tool has not finished, and its result asks for another round trip."""
    DRY_RUN = "dry_run"
    """The call passed every check, and was not sent because the tool may write."""
    NOT_KEPT = "not_kept"
    """The call repeats an earlier one, whose answer was too large to keep or was erased with its session."""


ENDINGS = {v1.ToolEnding.Value(f"TOOL_ENDING_{ending.name}"): ending for ending in ToolEnding}


@dataclass(frozen=True)
class ToolResult:
    """The outcome of a tool call."""

    response: v1.CallToolResponse
    """The daemon's full response."""

    @property
    def ending(self) -> ToolEnding:
        """How the call ended. An ending that this version of the SDK does not know is reported as `LOST`."""
        return ENDINGS.get(self.response.ending, ToolEnding.LOST)

    @property
    def ok(self) -> bool:
        """Whether the tool succeeded."""
        return not self.response.is_error

    @cached_property
    def value(self) -> Any:
        """The server's result or error as parsed JSON, or None if the server returned neither."""
        return _parse_json(self.response.json) if self.response.json else None

    @property
    def text(self) -> str:
        """The text to show to a model: the text of the result, or else a description of what went wrong."""
        # The server is not trusted to follow MCP's schema, so every type is checked.
        match self.value:
            case {"content": list(blocks)} if self.ending is ToolEnding.RESULT:
                texts = (block.get("text") for block in blocks if isinstance(block, dict))
                return "\n".join(text for text in texts if isinstance(text, str))
        return self.response.message or self.response.json


def _state_lost_error() -> errors.Error:
    error = errors.FailedPrecondition(
        "The session had ended, so the server was restarted, and has lost what earlier calls left in its "
        "memory and its temporary files. This call was not sent. Set up again what you need, and repeat it."
    )
    error.reason = "STATE_LOST"
    return error


class AsyncMcpSession(Resource):
    """A session with an MCP server, from `Client.start_mcp`. Leaving its `with` block stops the server.

    If the daemon has ended the session, for example because the daemon restarted, the next request starts the
    server again.

    A server that had answered a tool call loses its state that way. The next tool call is then not sent, and
    raises `FailedPrecondition` with the reason "STATE_LOST". The same happens to every other tool call that
    had begun by then and had not been sent yet.
    """

    def __init__(self, connection: Connection, launch: v1.McpLaunch, is_at_home: bool = False) -> None:
        self._connection, self._launch = connection, launch
        self._lock, self._is_stopped, self._open_calls = asyncio.Lock(), False, 0
        # The id of the session whose server holds state from earlier calls, or "" if there is none.
        self._session_with_state = ""
        # How many losses of state have been reported to the caller.
        self._losses_reported = 0
        # In a fleet, the home is the node that stores this server's idempotency keys. A session can move
        # there only as long as its server cannot have state.
        self._is_at_home, self._may_have_state = is_at_home, False
        self.info = v1.McpSession()
        """The daemon's description of the current session."""

    async def list_tools(self) -> list[Tool]:
        """Lists the server's tools."""

        def send(session_id: str) -> Awaitable[v1.ListToolsResponse]:
            return self._connection.send(
                self._connection.stubs.mcp.ListTools, v1.ListToolsRequest(session_id=session_id)
            )

        return [
            Tool(tool.name, _parse_json(tool.definition_json))
            for tool in (await self._with_session(send)).tools
        ]

    async def call_tool(
        self,
        tool: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        timeout: Seconds | None = None,
        key: str | None = None,
        dry_run: bool = False,
    ) -> ToolResult:
        """Calls a tool, and returns its outcome. A tool that fails gives a result, and does not raise.

        `timeout` defaults to the server's configured timeout, and cannot be longer. `key` is an idempotency
        key of your own. With `dry_run`, every check is made, but the call is sent only if the tool is
        configured as read-only.

        An interrupt kills the server, unless the server has other calls in progress. The next request then
        starts the server again.
        """
        request = v1.CallToolRequest(
            tool=to_text("tool", tool),
            arguments_json=_to_json(arguments),
            timeout=optional(to_duration, "timeout", timeout),
            dry_run=to_flag("dry_run", dry_run),
        )
        retry_until = self._connection.set_key(request, key)
        losses_at_start = self._losses_reported
        self._may_have_state |= key is None

        async def send(session_id: str) -> v1.CallToolResponse:
            # Read this before any await, so that it describes the session `session_id`. If the id of the
            # session from before a move reached the home, the home could not compare the server's variables
            # with those of the key's first call.
            is_at_home = self._is_at_home
            if self._session_with_state not in ("", session_id):
                # Yield first, so that calls that were started together with this one read the old count, and
                # so report the loss too.
                await asyncio.sleep(0)
                if self._losses_reported == losses_at_start:
                    self._session_with_state, self._losses_reported = "", losses_at_start + 1
            if self._losses_reported != losses_at_start:
                raise _state_lost_error()
            request.session_id = session_id
            try:
                response = await self._connection.send(
                    self._connection.stubs.mcp.CallTool, request, retry_until, self._home_headers(is_at_home)
                )
            except errors.FailedPrecondition as error:
                if error.reason != "KEY_AWAY_FROM_HOME" or is_at_home or not await self._move_to_home():
                    raise
                return await send(self.info.id)
            if response.json and not self.info.keeps_no_state:
                self._session_with_state = self._session_with_state or session_id
            return response

        self._open_calls += 1
        try:
            return ToolResult(await self._with_session(send))
        except asyncio.CancelledError:
            if self._open_calls == 1:
                await run_shielded(self._stop_server(), unwinding=True)
            raise
        finally:
            self._open_calls -= 1

    async def log(self) -> str:
        """Returns the end of the server's stderr, with control characters escaped."""
        request = v1.ReadMcpLogRequest(session_id=self.info.id)
        return (await self._connection.send(self._connection.stubs.mcp.ReadMcpLog, request)).text

    async def stop(self) -> None:
        """Ends the session, and returns once the server's processes are gone."""
        self._is_stopped = True
        await self._stop_server()
        self._connection.entered_resources.discard(self)

    async def _stop_server(self) -> None:
        """Stops the current server. Unlike after `stop`, a later request may start the server again."""
        async with self._lock:
            request = v1.StopMcpSessionRequest(session_id=self.info.id)
            with suppress(errors.NotFound):
                await self._connection.send_cleanup(lambda stubs: stubs.mcp.StopMcpSession, request)

    def _on_enter(self) -> None:
        self._connection.entered_resources.add(self)

    async def _release(self) -> None:
        await self.stop()

    async def _start(self, *, move_to_home: bool = False) -> None:
        connection, request = self._connection, v1.StartMcpSessionRequest(launch=self._launch)
        is_at_home = self._is_at_home or move_to_home
        response = await connection.try_once(
            lambda: connection.stubs.mcp.StartMcpSession(
                request, metadata=(*connection.endpoint.headers(), *self._home_headers(is_at_home))
            )
        )
        self.info, self._is_at_home = response.session, is_at_home

    def _home_headers(self, is_at_home: bool) -> Headers:
        return ((MCP_HOME_HEADER, self._launch.server),) if is_at_home else ()

    async def _move_to_home(self) -> bool:
        """Stops the server and starts it again on its home node, unless that could lose state.

        Returns whether the session is now on the home node.
        """
        async with self._lock:
            if not (self._is_at_home or self._may_have_state or self._is_stopped):
                request = v1.StopMcpSessionRequest(session_id=self.info.id)
                with suppress(errors.NotFound):
                    await self._connection.send(self._connection.stubs.mcp.StopMcpSession, request)
                await self._start(move_to_home=True)
            return self._is_at_home

    async def _with_session(self, send: Callable[[str], Awaitable[T]]) -> T:
        """Calls `send` with the session's id. If the session has ended, starts a new one and calls again."""
        session_id = self.info.id
        try:
            return await send(session_id)
        except errors.NotFound as error:
            async with self._lock:
                if error.reason != "SESSION_NOT_FOUND" or self._is_stopped:
                    raise
                if self.info.id == session_id:
                    await self._start()
        return await send(self.info.id)
