"""Implements Inspect's `SandboxEnvironment` interface, with one Run for each sample."""

import asyncio
import math
import shlex
from contextlib import suppress
from logging import getLogger
from typing import Any, ClassVar, Literal, overload

from inspect_ai.util import (
    ExecResult,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    sandboxenv,
)

from sandboxd import AsyncClient, AsyncRun, RunOptions, errors, v1
from sandboxd._aio.tasks import run_shielded
from sandboxd.inspect_ai import _compose
from sandboxd.inspect_ai._config import RunPlan, SandboxdConfig
from sandboxd.inspect_ai._translate import call_with_translated_errors, to_exec_result

Config = SandboxEnvironmentConfigType | None

log = getLogger(__name__)

TASK_LABEL = "inspect-ai/task"
MAX_LABEL_BYTES = 256
# How long a sample waits for capacity before a warning is logged.
WARN_AFTER_SECONDS = 60


@sandboxenv(name="sandboxd")
class SandboxdEnvironment(SandboxEnvironment):
    """An Inspect sandbox that is backed by one Run."""

    # The environments that have not been cleaned up yet, each with the config that it was created from.
    _open_environments: ClassVar[dict["SandboxdEnvironment", Config]] = {}

    def __init__(self, client: AsyncClient, run: AsyncRun) -> None:
        super().__init__()
        self.run = run
        """The sample's Run, for features that Inspect's interface lacks, such as ports and snapshots."""
        self._client = client
        self._max_timeout = math.inf

    @classmethod
    def config_files(cls) -> list[str]:
        """Returns the names of the config files that Inspect looks for beside a task."""
        # "Dockerfile" is listed so that it can be rejected. Otherwise Inspect would silently ignore it.
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> SandboxdConfig:
        """Restores a config from Inspect's log."""
        return SandboxdConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: Config) -> None:
        """Checks that the config is valid and that the daemon answers, before any sample starts."""
        _compose.check(config)
        async with AsyncClient() as client:
            await client.get_host()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        """Creates a sample's Run, and waits if there is no capacity for it yet."""
        plan, client, run = _compose.make_plan(config, metadata), AsyncClient(), None
        label = task_name.encode()[:MAX_LABEL_BYTES].decode(errors="ignore")
        try:
            if plan.must_not_pull:
                # The dry run fails if the image is missing. A lack of capacity is ignored, because the next
                # step waits for capacity.
                with suppress(errors.ResourceExhausted):
                    await client.dry_run(**plan.options)
            run = await _create_run_waiting_for_capacity(
                client, plan.options | {"labels": {TASK_LABEL: label}}
            )
            environment = cls(client, run)
            await environment._prepare(plan)
        except BaseException:
            await run_shielded(_destroy_and_close(client, run), unwinding=True)
            raise
        cls._open_environments[environment] = config
        return {plan.service: environment}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Config, environments: dict[str, SandboxEnvironment], interrupted: bool
    ) -> None:
        """Destroys a sample's Run."""
        for environment in environments.values():
            await environment.as_type(cls)._close(destroy=True)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Config, cleanup: bool) -> None:
        """Closes the task's remaining environments, and destroys their Runs if `cleanup` is set."""
        remaining = [
            environment for environment, own_config in cls._open_environments.items() if own_config == config
        ]
        await asyncio.gather(*(environment._close(destroy=cleanup) for environment in remaining))
        if remaining and not cleanup:
            ids = ", ".join(environment.run.id for environment in remaining)
            log.warning("These Runs stay until their ttl, or `inspect sandbox cleanup sandboxd`: %s", ids)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        """Destroys the Run `id`, or all the Runs that Inspect has created for this caller."""
        async with AsyncClient() as client:
            # Filter by owner, because an admin's listing includes everyone's Runs.
            caller = (await client.get_host()).caller
            own_runs = [
                run for run in await client.list_runs() if TASK_LABEL in run.labels and run.owner == caller
            ]
            for run_id in [id] if id else [run.id for run in own_runs]:
                await (await client.get_run(run_id)).destroy()
                print(f"Destroyed {run_id}")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Runs a command in the Run. The timeout is limited to the longest that the profile allows."""
        # Inspect passes None for an unlimited timeout, and its tools have fixed timeouts that a profile may
        # not allow. Both get the profile's maximum.
        seconds, limit = (
            min(timeout or math.inf, self._max_timeout),
            SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
        )
        try:
            result = await call_with_translated_errors(
                lambda: self.run.exec(
                    cmd, stdin=input, workdir=cwd, env=env, user=user, timeout=seconds, max_output=limit
                ),
                user,
            )
        except errors.InvalidArgument as error:
            # The model's command has a NUL byte or is too long. That must not end the sample.
            if error.field.startswith("command.argv") or error.reason == "MESSAGE_TOO_LARGE":
                return ExecResult(False, 126, "", f"sandboxd: {error}\n")
            raise
        return to_exec_result(result, user)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        """Writes a file in the Run, and creates any missing parent folders."""
        await call_with_translated_errors(lambda: self.run.files.write(file, contents, user=user), user, file)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        """Reads a file from the Run, up to Inspect's size limit."""
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        content = await call_with_translated_errors(
            lambda: self.run.files.read(file, max_bytes=limit, user=user), user, file
        )
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        """Returns the command with which a person can open a shell in the Run."""
        argv = [
            "sandboxd",
            "exec",
            "-it",
            *(["--user", user] if user else []),
            self.run.id,
            "--",
            "bash",
            "-l",
        ]
        return SandboxConnection(type="sandboxd", command=shlex.join(argv))

    def default_polling_interval(self) -> float:
        """Returns the seconds between Inspect's polls of a sandbox service."""
        return 0.2

    async def _prepare(self, plan: RunPlan) -> None:
        """Keeps the Run alive, removes its egress if the plan says so, and starts the service's command."""
        profile = await self.run.get_profile()
        self._max_timeout = profile.max.timeout.ToTimedelta().total_seconds()
        await self.run.keep_alive(plan.options.get("ttl") or profile.defaults.ttl.ToTimedelta())
        if plan.is_offline and (self.run.info.egress.allow or self.run.info.egress.host_ports):
            await self.run.revoke_all()
        if plan.is_service and (argv := plan.argv(await self._image())):
            terminal = (24, 80) if plan.has_terminal else None
            call = await self.run.start(argv, terminal=terminal, open_stdin=plan.keeps_stdin_open)
            if call.info.result.ending == v1.ENDING_FAILED_TO_START:
                raise ValueError(f"the command of the service {plan.service}: {call.info.result.message}")

    async def _image(self) -> v1.Image:
        return await self.run.get_image() if self.run.info.image_digest else v1.Image()

    async def _close(self, destroy: bool) -> None:
        if self in self._open_environments:
            del self._open_environments[self]
            await run_shielded(
                _destroy_and_close(self._client, self.run if destroy else None), unwinding=False
            )


async def _create_run_waiting_for_capacity(client: AsyncClient, options: RunOptions) -> AsyncRun:
    try:
        return await client.create_run(wait=WARN_AFTER_SECONDS, **options)
    except errors.Error as error:
        if error.retry_after is None:
            raise
        log.warning("A sample waits for room, which --no-sandbox-cleanup would never free: %s", error)
    return await client.create_run(wait=math.inf, **options)


async def _destroy_and_close(client: AsyncClient, run: AsyncRun | None) -> None:
    async with client:
        if run:
            await run.destroy()
