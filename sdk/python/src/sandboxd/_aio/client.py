"""`AsyncClient`, the entry point of the SDK. It owns the `Connection` that its Runs and sessions share."""

import asyncio
import os
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Unpack

from sandboxd import errors, v1
from sandboxd._aio import images
from sandboxd._aio.build import build
from sandboxd._aio.connection import Connection
from sandboxd._aio.fleet import delete_snapshot, list_on_all_nodes
from sandboxd._aio.mcp import AsyncMcpSession
from sandboxd._aio.run import AsyncRun
from sandboxd._aio.tasks import Resource, opening_for_with_block, returns_resource, run_shielded
from sandboxd._arguments import (
    LocalPath,
    RunPath,
    Seconds,
    optional,
    to_flag,
    to_local_path,
    to_mapping,
    to_seconds,
    to_secret_text,
    to_text,
)
from sandboxd._options import BuildOptions, ClientOptions, RunOptions
from sandboxd._requests import to_run_request

# The refusals that `create_run` can wait out, because they end soon or when other Runs end. An exhausted
# daily budget is not one of them.
TEMPORARY_REFUSALS = {"DRAINING", "HOST_FULL", "QUOTA_EXCEEDED", "RATE_LIMITED"}


class AsyncClient(Resource):
    """An asyncio client of one daemon or one fleet.

    `address` is the path of a Unix socket or an https:// URL. It defaults to the variable SANDBOXD_ADDRESS,
    and then to /run/sandboxd/sandboxd.sock. See `ClientOptions` for the other arguments.

    The client connects on first use. After that, use it only on the same event loop.
    """

    def __init__(
        self, address: str | os.PathLike[str] | None = None, **options: Unpack[ClientOptions]
    ) -> None:
        self._connection = Connection(address, options)

    @returns_resource
    async def create_run(self, *, wait: Seconds = 0, **options: Unpack[RunOptions]) -> AsyncRun:
        """Creates a Run, and returns it once it can execute commands. See `RunOptions` for the options.

        `wait` is how long to keep trying while the host is full or draining, or while a quota or a rate limit
        is reached. By default, such a refusal is raised at once.
        """
        deadline = time.monotonic() + to_seconds("wait", wait)
        request = to_run_request(options)
        while True:
            try:
                return await self._create(request, options.get("key"))
            except errors.Error as error:
                remaining = deadline - time.monotonic()
                if error.reason not in TEMPORARY_REFUSALS or error.retry_after is None or remaining <= 0:
                    raise
                await asyncio.sleep(min(remaining, error.retry_after * random.uniform(1, 1.5)))

    async def dry_run(self, **options: Unpack[RunOptions]) -> v1.Run:
        """Checks a `create_run` request without creating a Run or pulling an image.

        Raises the error that `create_run` would raise, or returns a description of the Run that it would
        create.
        """
        request = to_run_request(options)
        request.dry_run = True
        return (await self._connection.send(self._connection.stubs.runs.CreateRun, request)).run

    @returns_resource
    async def get_run(self, run_id: str) -> AsyncRun:
        """Returns a handle for an existing Run. Raises `RunNotFound` if there is no such Run.

        `run_id` is the Run's id, its name, or a prefix of its id that no other Run has. The handle keeps the
        whole id, so it never moves to a later Run of the same name.
        """
        request = v1.GetRunRequest(run_id=to_text("run_id", run_id))
        response = await self._connection.send(self._connection.stubs.runs.GetRun, request)
        return AsyncRun(self._connection, response.run)

    async def list_runs(
        self, *, labels: Mapping[str, str] | None = None, show_ended: bool = False
    ) -> list[v1.Run]:
        """Lists your Runs that have all of `labels`, oldest first. An admin sees everyone's Runs.

        `show_ended` adds the Runs that expired or were lost in the last 24 hours. In a fleet, the list
        covers every node.
        """
        request = v1.ListRunsRequest(
            labels=to_mapping("labels", labels), show_ended=to_flag("show_ended", show_ended)
        )
        return await list_on_all_nodes(
            self._connection,
            self._connection.stubs.runs.ListRuns,
            request,
            lambda page: page.runs,
            lambda run: run.create_time.ToNanoseconds(),
        )

    async def list_snapshots(self) -> list[v1.Snapshot]:
        """Lists the snapshots that you can see. In a fleet, the list covers every node."""
        return await list_on_all_nodes(
            self._connection,
            self._connection.stubs.snapshots.ListSnapshots,
            v1.ListSnapshotsRequest(),
            lambda page: page.snapshots,
            lambda snapshot: (snapshot.owner, snapshot.name),
        )

    async def delete_snapshot(self, name: str) -> None:
        """Deletes a snapshot.

        On a single daemon, a missing snapshot is not an error. In a fleet, it raises `NotFound`.
        """
        await delete_snapshot(self._connection, to_text("name", name))

    async def pull_image(
        self, name: str, *, username: str | None = None, password: str | None = None
    ) -> v1.Image:
        """Downloads or updates an image from a registry. Only an admin may do so.

        `username` and `password` default to the operator's login for that registry.
        """
        request = v1.PullImageRequest(
            name=to_text("name", name),
            username=optional(to_text, "username", username) or "",
            password=optional(to_secret_text, "password", password) or "",
        )
        return await images.pull(self._connection, request)

    async def import_image(self, path: LocalPath, name: str) -> v1.Image:
        """Imports a tar file as the image `name`. Only an admin may do so.

        The file is an OCI archive, the output of `docker save`, or a root filesystem. It may be compressed.
        """
        source = Path(to_local_path("path", path))
        return await images.import_archive(self._connection, source, to_text("name", name))

    async def build_image(
        self, name: str, context: LocalPath | None = None, **options: Unpack[BuildOptions]
    ) -> v1.Image:
        """Builds the image `name` from a Dockerfile. See `BuildOptions` for the options.

        `context` is the folder whose files COPY and ADD can use. Without it, the context is empty.

        Raises `BadDockerfile` before the first step if the Dockerfile cannot be built, and `BuildFailed` if a
        step fails. An interrupt cancels the build.
        """
        return await build(self._connection, name, context, options, dry_run=False)

    async def dry_run_build(
        self, name: str, context: LocalPath | None = None, **options: Unpack[BuildOptions]
    ) -> None:
        """Checks a `build_image` request and its Dockerfile, without pulling or building anything."""
        await build(self._connection, name, context, options, dry_run=True)

    async def export_image(self, name: str, path: LocalPath, *, tenant: str | None = None) -> None:
        """Writes an image to the file `path` as an OCI archive, completely or not at all."""
        request = v1.ExportImageRequest(name=to_text("name", name), tenant=_to_tenant(tenant))
        await images.export(self._connection, request, Path(to_local_path("path", path)))

    async def get_image(self, name: str, *, tenant: str | None = None) -> v1.Image:
        """Returns a stored image with its config. Raises `NotFound` if there is no such image.

        Here and in the other methods, an admin passes `tenant` to select one of that tenant's own images.
        """
        request = v1.GetImageRequest(name=to_text("name", name), tenant=_to_tenant(tenant))
        return (await self._connection.send(self._connection.stubs.images.GetImage, request)).image

    async def list_images(self) -> list[v1.Image]:
        """Lists your tenant's images, without their configs. An admin sees all stored images.

        In a fleet, the list covers every node.
        """
        return await list_on_all_nodes(
            self._connection,
            self._connection.stubs.images.ListImages,
            v1.ListImagesRequest(),
            lambda page: page.images,
            lambda image: (image.name, image.tenant),
        )

    async def remove_image(self, name: str, *, tenant: str | None = None) -> None:
        """Removes an image that no Run, pool or snapshot uses. A missing image is not an error."""
        request = v1.DeleteImageRequest(name=to_text("name", name), tenant=_to_tenant(tenant))
        with suppress(errors.NotFound):
            await self._connection.send(self._connection.stubs.images.DeleteImage, request)

    async def list_mcp_servers(self) -> list[v1.McpServer]:
        """Lists the MCP servers that you may use. A remote one has a `url`, and your `login_state`."""
        method = self._connection.stubs.mcp.ListMcpServers
        return await self._connection.list_all(method, v1.ListMcpServersRequest(), lambda page: page.servers)

    @returns_resource
    async def start_mcp(
        self,
        server: str,
        *,
        env: Mapping[str, RunPath] | None = None,
        subject: str | None = None,
        own_keys: bool = False,
    ) -> AsyncMcpSession:
        """Starts one of the operator's MCP servers in a new Run, or connects to a remote one.

        If you act for several users, `subject` names the one that this session is for. Each subject has its
        own data folder, logins and steps.

        In a fleet, `own_keys` starts the server on the node that stores the idempotency keys of its tool
        calls. You need that only if a tool call with a `key` follows one without a key.
        """
        launch = v1.McpLaunch(
            server=to_text("server", server),
            env=to_mapping("env", env),
            subject=optional(to_text, "subject", subject) or "",
        )
        session = AsyncMcpSession(self._connection, launch, to_flag("own_keys", own_keys))
        await self._connection.create(session._start, lambda _: session.stop())
        return session

    async def list_profiles(self) -> list[v1.Profile]:
        """Lists the profiles that you may use, with their defaults and the most that can be requested."""
        return await self._connection.list_profiles()

    async def get_host(self) -> v1.GetHostResponse:
        """Returns information about the daemon, such as its version and the caller that it sees you as."""
        return await self._connection.send(self._connection.stubs.host.GetHost, v1.GetHostRequest())

    async def close(self) -> None:
        """Closes the client.

        This destroys the Runs whose `with` block is still open, and the Runs that are still being created.
        Every other Run lives until its deadline.
        """
        await run_shielded(self._connection.close(), unwinding=False)

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # Wait for the whole cleanup even if the block raised, because the program may exit right afterwards.
        await self.close()

    async def _release(self) -> None:
        await self.close()

    async def _create(self, request: v1.CreateRunRequest, key: str | None) -> AsyncRun:
        connection = self._connection
        retry_until = connection.set_key(request, key)

        async def create() -> AsyncRun:
            return AsyncRun(
                connection,
                (await connection.stubs.runs.CreateRun(request, metadata=connection.endpoint.headers())).run,
            )

        if key and not opening_for_with_block.get():
            # A caller who chose the key can repeat the request to get the Run, so a cancel leaves it alive.
            return await connection.retry(create, retry_until)
        return await connection.create(lambda: connection.retry(create, retry_until), AsyncRun.destroy)


def _to_tenant(tenant: object) -> str:
    return optional(to_text, "tenant", tenant) or ""
