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

from sandboxd import AsyncClient, AsyncRun, RunOptions, errors
from sandboxd._aio.tasks import run_shielded
from sandboxd._compose.caps import GenerousCaps
from sandboxd._compose.differences import Differences
from sandboxd._compose.images import ServiceImages
from sandboxd._compose.service import SandboxdConfig, Service
from sandboxd._compose.start import create_run, start
from sandboxd.inspect_ai._config import read_common_service, read_service
from sandboxd.inspect_ai._report import Report, add_to_sample_log
from sandboxd.inspect_ai._translate import call_with_translated_errors, to_exec_result

Config = SandboxEnvironmentConfigType | None

log = getLogger(__name__)

TASK_LABEL = "inspect-ai/task"
MAX_LABEL_BYTES = 256


@sandboxenv(name="sandboxd")
class SandboxdEnvironment(SandboxEnvironment):
    """An Inspect sandbox that is backed by one Run."""

    # The environments that have not been cleaned up yet, each with the config that it was created from.
    _open_environments: ClassVar[dict["SandboxdEnvironment", Config]] = {}
    _images: ClassVar = ServiceImages("inspect-ai", print)
    _caps: ClassVar = GenerousCaps(print)
    _report: ClassVar = Report()

    def __init__(self, client: AsyncClient, run: AsyncRun, differences: Differences) -> None:
        super().__init__()
        self.run = run
        """The sample's Run, for features that Inspect's interface lacks, such as ports and snapshots."""
        self._client, self._differences = client, differences
        self._max_timeout = math.inf

    @classmethod
    def config_files(cls) -> list[str]:
        """Returns the names of the config files that Inspect looks for beside a task."""
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> SandboxdConfig:
        """Restores a config from Inspect's log."""
        return SandboxdConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: Config) -> None:
        """Checks the config, and builds or pulls its image, before any sample starts."""
        service = read_common_service(config)
        async with AsyncClient() as client:
            try:
                await (cls._prepare(client, service, task_name) if service else client.get_host())
            except BaseException:
                # Inspect does not call `task_cleanup` for a task that has failed to start.
                await run_shielded(cls._forget_prepared(remove_images=True), unwinding=True)
                raise

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        """Creates a sample's Run, and waits if there is no capacity for it yet."""
        if config is None or isinstance(config, SandboxdConfig):
            service, options = None, (config or SandboxdConfig()).to_options()
        else:
            service = read_service(config, metadata)
        client, run = AsyncClient(), None
        try:
            if service:
                options = await cls._prepare(client, service, task_name)
            run = await create_run(client, options | {"labels": _labels(task_name)})
            environment = cls(client, run, Differences(is_offline=bool(service and service.is_offline)))
            await environment._keep_alive(options)
            if service:
                await start(run, service)
        except BaseException:
            await run_shielded(_destroy_and_close(client, run), unwinding=True)
            raise
        cls._open_environments[environment] = config
        return {service.name if service else "default": environment}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Config, environments: dict[str, SandboxEnvironment], interrupted: bool
    ) -> None:
        """Reports the caps and the denials that a sample has met, and destroys its Run."""
        for environment in (environment.as_type(cls) for environment in environments.values()):
            try:
                await environment._count_differences()
                add_to_sample_log(environment._differences)
            finally:
                await environment._close(destroy=True)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Config, cleanup: bool) -> None:
        """Closes the task's remaining environments. With `cleanup`, it removes their Runs and images."""
        remaining = [
            environment for environment, own_config in cls._open_environments.items() if own_config == config
        ]
        await asyncio.gather(*(environment._count_differences() for environment in remaining))
        await asyncio.gather(*(environment._close(destroy=cleanup) for environment in remaining))
        cls._report.flush()
        if remaining and not cleanup:
            ids = ", ".join(environment.run.id for environment in remaining)
            log.warning("These Runs stay until their ttl, or `inspect sandbox cleanup sandboxd`: %s", ids)
        await cls._forget_prepared(remove_images=cleanup)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        """Destroys the Run `id`, or all the Runs and unused images that Inspect has made for this caller."""
        async with AsyncClient() as client:
            # Filter by owner, because an admin's listing includes everyone's Runs.
            caller = (await client.get_host()).caller
            own_runs = [
                run for run in await client.list_runs() if TASK_LABEL in run.labels and run.owner == caller
            ]
            for run_id in [id] if id else [run.id for run in own_runs]:
                await (await client.get_run(run_id)).destroy()
                print(f"Destroyed {run_id}")
            if not id:
                await cls._images.remove_leftovers(client)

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
        self._differences.add_result(result, is_timeout_capped=seconds != timeout)
        return to_exec_result(result, user)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        """Writes a file in the Run, and creates any missing parent folders."""
        try:
            await call_with_translated_errors(
                lambda: self.run.files.write(file, contents, user=user), user, file
            )
        except OSError as error:
            if isinstance(error.__cause__, errors.Error) and error.__cause__.reason == "DISK_FULL":
                self._differences.caps.add("disk")
            raise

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

    @classmethod
    async def _prepare(cls, client: AsyncClient, service: Service, task_name: str) -> RunOptions:
        """Returns the options for a Run of the service. Only the first call for a service takes long."""
        return await cls._caps.add_to(client, await cls._images.prepare(client, service, _labels(task_name)))

    @classmethod
    async def _forget_prepared(cls, remove_images: bool) -> None:
        """Makes the next eval build again, in case its files have changed, unless samples still run."""
        if not cls._open_environments:
            cls._caps.clear()
            async with AsyncClient() as client:
                await cls._images.forget(client, remove=remove_images)

    async def _keep_alive(self, options: RunOptions) -> None:
        profile = await self.run.get_profile()
        self._max_timeout = profile.max.timeout.ToTimedelta().total_seconds()
        await self.run.keep_alive(options.get("ttl") or profile.defaults.ttl.ToTimedelta())

    async def _count_differences(self) -> None:
        # The Run may have ended, and what its calls have reported is then all that is known.
        with suppress(errors.Error):
            self._differences.add_usage((await self.run.refresh()).usage)
        self._report.count(self.run.info.labels[TASK_LABEL], self._differences)

    async def _close(self, destroy: bool) -> None:
        if self in self._open_environments:
            del self._open_environments[self]
            await run_shielded(
                _destroy_and_close(self._client, self.run if destroy else None), unwinding=False
            )


def _labels(task_name: str) -> dict[str, str]:
    return {TASK_LABEL: task_name.encode()[:MAX_LABEL_BYTES].decode(errors="ignore")}


async def _destroy_and_close(client: AsyncClient, run: AsyncRun | None) -> None:
    async with client:
        if run:
            await run.destroy()
