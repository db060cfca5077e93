"""The headers and requests that a client needs only behind a fleet's proxy. See docs/fleet.md."""

import grpc

from sandboxd import errors, v1
from sandboxd._aio.connection import Connection

# The response header in which the proxy lists its nodes.
NODES_HEADER = "sandboxd-nodes"
# The request header that makes the proxy send a request to the named node.
NODE_HEADER = "sandboxd-node"
# The request header that makes the proxy pick the named MCP server's home node, which stores its keys.
MCP_HOME_HEADER = "sandboxd-mcp-home"

# A node answers NOT_FOUND if it lacks the snapshot. The proxy answers FAILED_PRECONDITION if it cannot tell
# which node has the snapshot.
NOT_DELETED_CODES = (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.FAILED_PRECONDITION)


async def delete_snapshot(connection: Connection, name: str) -> None:
    """Deletes a snapshot on a single daemon, or on every node of a fleet that has it."""

    async def delete(*headers: tuple[str, str]) -> list[str] | None:
        """Returns None if the snapshot was deleted. Otherwise returns the fleet's nodes, if any."""
        try:
            await connection.stubs.snapshots.DeleteSnapshot(
                v1.DeleteSnapshotRequest(name=name), metadata=(*connection.endpoint.headers(), *headers)
            )
        except grpc.aio.AioRpcError as failure:
            nodes = (failure.trailing_metadata() or grpc.aio.Metadata()).get(NODES_HEADER)
            if isinstance(nodes, str) and failure.code() in NOT_DELETED_CODES:
                return nodes.split("/")
            if failure.code() == grpc.StatusCode.NOT_FOUND:
                return []
            raise
        return None

    async def delete_on(node: str) -> bool:
        return await connection.retry(lambda: delete((NODE_HEADER, node))) is None

    nodes = await connection.retry(delete)
    # The proxy may not list a node that is down, so the snapshot may still exist even if no node had it.
    if nodes and not any([await delete_on(node) for node in nodes]):
        error = errors.NotFound(f"no node of the fleet has a snapshot {name!r}, so nothing was deleted")
        error.reason = "SNAPSHOT_NOT_FOUND"
        raise error
