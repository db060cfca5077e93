"""Implements Inspect's `SandboxEnvironment` interface, with one Run for each service of each sample."""

import asyncio
import math
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from logging import getLogger
from typing import Any, ClassVar, Literal, overload

from inspect_ai._util.error import PrerequisiteError
from inspect_ai.log import transcript
from inspect_ai.util import (
    ExecResult,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    sandboxenv,
)
from rich.markup import escape

from sandboxd import AsyncClient, errors
from sandboxd._aio.tasks import run_shielded
from sandboxd._compose import ComposeError, Launcher, Stack
from sandboxd._compose.report import Report
from sandboxd._compose.service import SandboxdConfig
from sandboxd.inspect_ai._clients import ClientPool
from sandboxd.inspect_ai._config import Config, default_service, read_project, uses_metadata
from sandboxd.inspect_ai._translate import call_with_translated_errors, to_exec_result

log = getLogger(__name__)

TASK_LABEL = "inspect-ai/task"


@dataclass(eq=False)
class _Sample:
    """What the environments of one sample share."""

    task_name: str
    config: Config
    client: AsyncClient
    stack: Stack


@sandboxenv(name="sandboxd")
class SandboxdEnvironment(SandboxEnvironment):
    """An Inspect sandbox that is backed by one Run."""

    # The samples that have not been cleaned up yet.
    _open_samples: ClassVar[set[_Sample]] = set()
    _clients: ClassVar = ClientPool()
    _launcher: ClassVar = Launcher("inspect-ai", print)
    _report: ClassVar = Report()

    def __init__(self, sample: _Sample, service: str) -> None:
        super().__init__()
        self.run = sample.stack.runs[service]
        """The service's Run, for features that Inspect's interface lacks, such as ports and snapshots."""
        self._sample, self._differences = sample, sample.stack.differences[service]
        self._max_timeout, self._ports = sample.stack.max_timeouts[service], sample.stack.ports[service]

    @classmethod
    def config_files(cls) -> list[str]:
        """Returns the names of the config files that Inspect looks for beside a task."""
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> SandboxdConfig:
        """Restores a config from Inspect's log."""
        return SandboxdConfig(**config)

    @classmethod
    async def task_init_environment(cls, config: Config, metadata: dict[str, str]) -> dict[str, str]:
        """Checks a config that depends on a sample's metadata. Inspect asks before any sample starts."""
        if uses_metadata(config):
            with _errors_as_message():
                read_project(config, metadata)
        return {}

    @classmethod
    async def task_init(cls, task_name: str, config: Config) -> None:
        """Checks the config, and builds or pulls its images, before any sample starts."""
        with _errors_as_message():
            project = None if uses_metadata(config) else read_project(config, {})
            async with AsyncClient() as client:
                await client.get_host()
                try:
                    if project:
                        await cls._launcher.prepare(client, project, {TASK_LABEL: task_name})
                except BaseException:
                    # Inspect does not call `task_cleanup` for a task that has failed to start.
                    await run_shielded(cls._forget_prepared(remove_images=True), unwinding=True)
                    raise
        cls._clients.open()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        """Starts a sample's services, and waits if there is no capacity for them yet."""
        with _errors_as_message():
            project, client = read_project(config, metadata), cls._clients.take()
            try:
                stack = await cls._launcher.start(client, project, {TASK_LABEL: task_name})
            except BaseException:
                await run_shielded(client.close(), unwinding=True)
                raise
        cls._open_samples.add(sample := _Sample(task_name, config, client, stack))
        # Inspect takes the first environment as the default.
        return {name: cls(sample, name) for name in dict.fromkeys([default_service(project), *stack.runs])}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Config, environments: dict[str, SandboxEnvironment], interrupted: bool
    ) -> None:
        """Reports what may have lowered a sample's score, and destroys its Runs."""
        for sample in {environment.as_type(cls)._sample for environment in environments.values()}:
            try:
                await cls._count_differences(sample)
                for service, differences in sample.stack.differences.items():
                    if differences:
                        where = {"service": service} if len(sample.stack.runs) > 1 else {}
                        transcript().info(where | differences.to_json(), source="sandboxd")
            finally:
                await cls._close(sample, destroy=True)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Config, cleanup: bool) -> None:
        """Closes the task's remaining samples. With `cleanup`, it removes their Runs and images."""
        await run_shielded(cls._clients.close(), unwinding=False)
        remaining = [sample for sample in cls._open_samples if sample.config == config]
        await asyncio.gather(*map(cls._count_differences, remaining))
        await asyncio.gather(*(cls._close(sample, destroy=cleanup) for sample in remaining))
        cls._report.flush()
        if remaining and not cleanup:
            ids = ", ".join(run.id for sample in remaining for run in sample.stack.runs.values())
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
                await cls._launcher.remove_leftovers(client)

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
        ports = [
            {
                "container_port": port,
                "protocol": "tcp",
                "mappings": [{"host_ip": "127.0.0.1", "host_port": local}],
            }
            for port, local in self._ports.items()
        ]
        return SandboxConnection.model_validate(
            {"type": "sandboxd", "command": shlex.join(argv), "ports": ports or None}
        )

    def default_polling_interval(self) -> float:
        """Returns the seconds between Inspect's polls of a sandbox service."""
        return 0.2

    @classmethod
    async def _forget_prepared(cls, remove_images: bool) -> None:
        """Makes the next eval build again, in case its files have changed, unless samples still run."""
        if not cls._open_samples:
            async with AsyncClient() as client:
                await cls._launcher.forget(client, remove=remove_images)

    @classmethod
    async def _count_differences(cls, sample: _Sample) -> None:
        if sample in cls._open_samples:
            cls._report.count(sample.task_name, await sample.stack.collect_differences())

    @classmethod
    async def _close(cls, sample: _Sample, destroy: bool) -> None:
        async def close() -> None:
            is_reusable = False
            try:
                await sample.stack.stop(destroy)
                is_reusable = destroy
            finally:
                # Closing the client stops extending the deadlines of the Runs that remain.
                await (cls._clients.give_back(sample.client) if is_reusable else sample.client.close())

        if sample in cls._open_samples:
            cls._open_samples.remove(sample)
            await run_shielded(close(), unwinding=False)


@contextmanager
def _errors_as_message() -> Iterator[None]:
    """Raises an error about the config, the host or a service so that Inspect shows only its message."""
    try:
        yield
    except (ComposeError, errors.Error, OSError) as error:
        lines = [str(error), *getattr(error, "__notes__", ())]
        # Inspect shows errors with the library rich, which drops the frames up to one that has this variable.
        _rich_traceback_guard = True
        raise PrerequisiteError(escape("\n".join(lines))) from None
