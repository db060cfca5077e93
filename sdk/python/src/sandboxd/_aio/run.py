"""`AsyncRun`, the handle of one sandbox. `AsyncClient` creates it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Unpack

from sandboxd import errors, v1
from sandboxd._aio.call import DEFAULT_MAX_OUTPUT, AsyncCall
from sandboxd._aio.code import AsyncCodeContexts, run_code
from sandboxd._aio.connection import Connection
from sandboxd._aio.files import AsyncFiles
from sandboxd._aio.forward import AsyncForward
from sandboxd._aio.tasks import Resource, log, returns_resource
from sandboxd._arguments import (
    Port,
    Seconds,
    Size,
    optional,
    to_duration,
    to_flag,
    to_list,
    to_port,
    to_seconds,
    to_secret_text,
    to_size,
    to_text,
)
from sandboxd._execution import Execution
from sandboxd._options import CallOptions, CodeOptions, Command
from sandboxd._requests import has_no_timeout, to_command
from sandboxd._results import Result


class AsyncRun(Resource):
    """One sandbox, from `Client.create_run` or `Client.get_run`.

    Leaving the Run's `with` block destroys the Run, and so does closing the client while that block is open.
    Without a `with` block, the Run lives until its deadline.
    """

    def __init__(self, connection: Connection, info: v1.Run) -> None:
        self.id = info.id
        """The whole id of the Run, which `Client.get_run` accepts."""
        self.info = info
        """The daemon's latest description of the Run. `refresh` updates it."""
        self.files = AsyncFiles(connection, info.id)
        """The methods that read, write and copy the Run's files."""
        self.code_contexts = AsyncCodeContexts(connection, info.id)
        """The methods that manage the kernels of `run_code`."""
        self._connection = connection
        self._forwards: list[AsyncForward] = []
        self._renew_task: asyncio.Task[None] | None = None
        self._is_destroyed = False

    async def exec(
        self, command: Command, *, max_output: Size = DEFAULT_MAX_OUTPUT, **options: Unpack[CallOptions]
    ) -> Result:
        """Runs a command, waits for it to end, and returns its result. See `CallOptions` for the options.

        `command` is a list of a program and its arguments, or a string for `/bin/sh -c`. A command that fails
        gives a result, and does not raise. A stream that is longer than `max_output` is cut to its head and
        its tail.
        """
        if to_flag("open_stdin", options.get("open_stdin")):
            raise ValueError("`exec` cannot keep stdin open; pass `stdin`, or use `stream`")
        limit = to_size("max_output", max_output)
        call = await AsyncCall._start(
            self._connection, self.id, command, options, detach=False, needs_pid=False
        )
        async with call:
            return await call.wait(max_output=limit)

    @returns_resource
    async def stream(self, command: Command, **options: Unpack[CallOptions]) -> AsyncCall:
        """Starts a command, and returns a call that you can iterate over to read output as it is written."""
        return await AsyncCall._start(self._connection, self.id, command, options, detach=False)

    @returns_resource
    async def start(self, command: Command, **options: Unpack[CallOptions]) -> AsyncCall:
        """Starts a detached command, such as a server. The command has no timeout unless you give one."""
        return await AsyncCall._start(self._connection, self.id, command, options, detach=True)

    async def run_code(self, code: str, **options: Unpack[CodeOptions]) -> Execution:
        """Runs code on a Jupyter kernel, which keeps its variables. See `CodeOptions` for the options.

        The Run's image must have Python with `ipykernel`. An exception in the code gives an execution with an
        `error`, and does not raise.
        """
        return await run_code(self._connection, self.id, code, options)

    @returns_resource
    async def get_call(self, call_id: str) -> AsyncCall:
        """Returns a handle for an earlier call. The handle behaves like that of a detached command."""
        request = v1.GetCallRequest(run_id=self.id, call_id=to_text("call_id", call_id))
        return AsyncCall(
            self._connection,
            (await self._connection.send(self._connection.stubs.calls.GetCall, request)).call,
        )

    async def list_calls(self, *, running_only: bool = False) -> list[v1.Call]:
        """Lists the Run's calls, oldest first. `running_only` leaves out those that have ended."""
        request = v1.ListCallsRequest(run_id=self.id, running_only=to_flag("running_only", running_only))
        return await self._connection.list_all(
            self._connection.stubs.calls.ListCalls, request, lambda page: page.calls
        )

    async def dry_run(self, command: Command, **options: Unpack[CallOptions]) -> None:
        """Checks a command without starting it. Raises the error that starting it would raise."""
        request = v1.StreamExecRequest(run_id=self.id, command=to_command(command, options), dry_run=True)
        request.no_default_timeout = has_no_timeout(options)
        method = self._connection.stubs.calls.StreamExec
        await self._connection.retry(
            lambda: method(request, metadata=self._connection.endpoint.headers()).read()
        )

    @returns_resource
    async def forward(self, port: Port, *, local_port: Port = 0, all_users: bool = False) -> AsyncForward:
        """Makes `port` of the Run reachable on 127.0.0.1, until the forward or the Run is closed.

        `local_port` defaults to a free port, which you can read from the forward's `port`. As on the command
        line, `port` can also give both ports, as the text "LOCAL:PORT".

        Only your own user can connect, unless you set `all_users`. Checking the user needs Linux, so other
        systems require `all_users`.
        """
        local_port = 0 if local_port is None else to_port("local_port", local_port, lowest=0)
        if isinstance(port, str) and ":" in port:
            if local_port:
                raise ValueError(f"port: {port!r} has a local port already; leave out local_port")
            local, port = port.split(":", 1)
            local_port = to_port("port", local, lowest=0)
        target = v1.ForwardRequest.Open(run_id=self.id, port=to_port("port", port))
        forward = await AsyncForward._listen(
            self._connection, target, local_port, to_flag("all_users", all_users)
        )
        self._forwards.append(forward)
        return forward

    async def allow(self, *rules: str, host_ports: Sequence[Port] = ()) -> None:
        """Adds egress rules, such as "example.com", and ports of the host that the Run may connect to."""
        request = v1.UpdateEgressRequest(
            run_id=self.id,
            add_rules=to_list(to_text, "rules", rules),
            add_host_ports=to_list(to_port, "host_ports", host_ports),
        )
        self.info = (await self._connection.send(self._connection.stubs.runs.UpdateEgress, request)).run

    async def revoke(self, *rules: str, host_ports: Sequence[Port] = ()) -> None:
        """Removes egress rules and host ports, and resets the connections that depended on them.

        It is an error if the Run does not have one of them.
        """
        request = v1.UpdateEgressRequest(
            run_id=self.id,
            remove_rules=to_list(to_text, "rules", rules),
            remove_host_ports=to_list(to_port, "host_ports", host_ports),
        )
        self.info = (await self._connection.send_once(self._connection.stubs.runs.UpdateEgress, request)).run

    async def revoke_all(self) -> None:
        """Removes all of the Run's egress rules and host ports."""
        await self.set_egress()

    async def set_egress(self, *rules: str, host_ports: Sequence[Port] = ()) -> None:
        """Replaces the egress rules and host ports in one step. Connections that stay allowed stay open."""
        request = v1.UpdateEgressRequest(
            run_id=self.id,
            remove_all=True,
            add_rules=to_list(to_text, "rules", rules),
            add_host_ports=to_list(to_port, "host_ports", host_ports),
        )
        self.info = (await self._connection.send(self._connection.stubs.runs.UpdateEgress, request)).run

    async def update_secret(self, name: str, value: str) -> None:
        """Replaces the value of a secret that you gave to the Run. Its placeholder stays the same."""
        request = v1.UpdateSecretRequest(
            run_id=self.id, name=to_secret_text("name", name), value=to_secret_text("value", value)
        )
        await self._connection.send(self._connection.stubs.runs.UpdateSecret, request)

    async def snapshot(self, name: str, *, ttl: Seconds | None = None) -> v1.Snapshot:
        """Saves the Run as a snapshot, which `create_run(snapshot=name)` can copy."""
        request = v1.CreateSnapshotRequest(
            run_id=self.id, name=to_text("name", name), ttl=optional(to_duration, "ttl", ttl)
        )
        return (
            await self._connection.send_once(self._connection.stubs.snapshots.CreateSnapshot, request)
        ).snapshot

    async def commit(self, name: str) -> v1.Image:
        """Saves the Run's files, without its mounts, as an image that `create_run(image=name)` can use."""
        request = v1.CommitImageRequest(run_id=self.id, name=to_text("name", name))
        return (await self._connection.send_once(self._connection.stubs.images.CommitImage, request)).image

    async def pause(self, *, stop_deadline: bool = False) -> None:
        """Freezes every process of the Run. The timeouts of its calls keep running.

        So does its deadline, unless you set `stop_deadline`. The Run can then stay paused for its profile's
        `max.pause`.
        """
        request = v1.PauseRunRequest(run_id=self.id, stop_deadline=to_flag("stop_deadline", stop_deadline))
        self.info = (await self._connection.send(self._connection.stubs.runs.PauseRun, request)).run

    async def resume(self) -> None:
        """Lets the processes of a paused Run continue."""
        self.info = (
            await self._connection.send(
                self._connection.stubs.runs.ResumeRun, v1.ResumeRunRequest(run_id=self.id)
            )
        ).run

    async def refresh(self) -> v1.Run:
        """Updates `info` from the daemon, and returns it. It includes the Run's current usage."""
        self.info = (
            await self._connection.send(self._connection.stubs.runs.GetRun, v1.GetRunRequest(run_id=self.id))
        ).run
        return self.info

    async def get_profile(self) -> v1.Profile:
        """Returns the current settings of the Run's profile, including the most that can be requested."""
        for profile in await self._connection.list_profiles():
            if profile.name == self.info.profile:
                return profile
        raise errors.NotFound(f"the profile {self.info.profile!r} has been removed")

    async def get_image(self) -> v1.Image:
        """Returns a description of the Run's image, including its entrypoint.

        Raises `NotFound` if the image is `host` or is installed as a file.
        """
        return (
            await self._connection.send(
                self._connection.stubs.images.GetImage, v1.GetImageRequest(run_id=self.id)
            )
        ).image

    async def extend(self, ttl: Seconds) -> None:
        """Sets the Run's deadline to `ttl` from now. If the deadline is stopped, `ttl` starts at `resume`."""
        request = v1.ExtendRunRequest(run_id=self.id, ttl=to_duration("ttl", ttl))
        self.info = (await self._connection.send(self._connection.stubs.runs.ExtendRun, request)).run

    async def keep_alive(self, ttl: Seconds | None = None) -> None:
        """Extends the Run's deadline repeatedly, for as long as the client is open.

        If this process dies, the Run expires within `ttl`, which defaults to the profile's ttl.
        """
        if ttl is None:
            ttl = (await self.get_profile()).defaults.ttl.ToTimedelta()
        seconds = to_seconds("ttl", ttl)
        await self.extend(seconds)
        self._stop_renewing()
        self._renew_task = self._connection.spawn_background(self._renew(seconds))

    async def destroy(self) -> None:
        """Destroys the Run. It is not an error if the Run is already gone.

        This method also works after the client has been closed.
        """
        self._stop_renewing()
        while self._forwards:
            await self._forwards.pop().close()
        with suppress(errors.RunNotFound):
            await self._connection.send_cleanup(
                lambda stubs: stubs.runs.DestroyRun, v1.DestroyRunRequest(run_id=self.id)
            )
        self._is_destroyed = True
        self._connection.entered_resources.discard(self)

    def _on_enter(self) -> None:
        self._connection.entered_resources.add(self)

    async def _release(self) -> None:
        if not self._is_destroyed:
            await self.destroy()

    def _stop_renewing(self) -> None:
        if self._renew_task:
            self._renew_task.cancel()

    async def _renew(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds / 3)
            try:
                await self.extend(seconds)
            except (errors.RunNotFound, errors.RunEnded):
                return
            except (errors.Error, OSError) as error:
                log.warning("cannot keep Run %s alive: %s", self.id, error)
