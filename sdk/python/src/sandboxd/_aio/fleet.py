"""The headers and requests that a client needs only behind a fleet's proxy. See docs/fleet.md."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import grpc

from sandboxd import errors, v1
from sandboxd._aio.connection import Connection, PagedRequest, PagedResponse
from sandboxd._status import NODES_HEADER

# The request header that makes the proxy send a request to the named node.
NODE_HEADER = "sandboxd-node"
# The request header that makes the proxy pick the named MCP server's home node, which stores its keys.
MCP_HOME_HEADER = "sandboxd-mcp-home"

T = TypeVar("T")


async def list_on_all_nodes(
    connection: Connection,
    method: grpc.aio.UnaryUnaryMultiCallable[PagedRequest, PagedResponse],
    request: PagedRequest,
    get_items: Callable[[PagedResponse], Iterable[T]],
    sort_key: Callable[[T], Any],
) -> list[T]:
    """Returns the listing of a single daemon, or the listings of all nodes of a fleet, merged by `sort_key`.

    A node that is down makes the whole listing fail, because a partial list would look complete.
    """
    try:
        return await connection.list_all(method, copy.copy(request), get_items)
    except errors.FailedPrecondition as refusal:
        if not (nodes := _nodes_in(refusal)):
            raise
    items: list[T] = []
    for node in nodes:
        headers = ((NODE_HEADER, node),)
        items += await connection.list_all(method, copy.copy(request), get_items, headers=headers)
    return sorted(items, key=sort_key)


async def delete_snapshot(connection: Connection, name: str) -> None:
    """Deletes a snapshot on a single daemon, or on every node of a fleet that has it."""
    method, request = connection.stubs.snapshots.DeleteSnapshot, v1.DeleteSnapshotRequest(name=name)
    try:
        await connection.send(method, request)
        return
    except errors.NotFound as error:
        if not (nodes := _nodes_in(error)):
            return
    except errors.FailedPrecondition as refusal:
        # The proxy cannot tell which node has the snapshot.
        if not (nodes := _nodes_in(refusal)):
            raise

    is_deleted = False
    for node in nodes:
        with suppress(errors.NotFound):
            await connection.send(method, request, headers=((NODE_HEADER, node),))
            is_deleted = True
    # The proxy may not list a node that is down, so the snapshot may still exist even if no node had it.
    if not is_deleted:
        missing = errors.NotFound(f"no node of the fleet has a snapshot {name!r}, so nothing was deleted")
        missing.reason = "SNAPSHOT_NOT_FOUND"
        raise missing


def _nodes_in(error: errors.Error) -> list[str]:
    """Returns the nodes that the proxy listed with an error. A single daemon lists none."""
    return [node for node in error.metadata.get(NODES_HEADER, "").split("/") if node]
