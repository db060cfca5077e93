"""One Run for each sample."""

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
from sandboxd._aio.tasks import see_through
from sandboxd.inspect_ai import _compose
from sandboxd.inspect_ai._config import Plan, SandboxdConfig
from sandboxd.inspect_ai._outcomes import as_inspect_expects, to_exec_result

Config = SandboxEnvironmentConfigType | None

log = getLogger(__name__)

TASK_LABEL = "inspect-ai/task"
LABEL_BYTES = 256
QUIET_WAIT_SECONDS = 60


@sandboxenv(name="sandboxd")
class SandboxdEnvironment(SandboxEnvironment):
    # Those that no `sample_cleanup` has reached yet.
    _open: ClassVar[dict["SandboxdEnvironment", Config]] = {}

    def __init__(self, client: AsyncClient, run: AsyncRun) -> None:
        super().__init__()
        self.run = run
        """For what Inspect has no word for, such as ports and snapshots."""
        self._client = client
        self._longest_timeout = math.inf

    @classmethod
    def config_files(cls) -> list[str]:
        # A Dockerfile is listed to be refused. Inspect would otherwise run the task without it.
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> SandboxdConfig:
        return SandboxdConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: Config) -> None:
        _compose.check(config)
        async with AsyncClient() as client:
            await client.get_host()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        plan, client, run = _compose.plan_for(config, metadata), AsyncClient(), None
        label = task_name.encode()[:LABEL_BYTES].decode(errors="ignore")
        try:
            if plan.must_not_pull:
                # It fails if the image is missing. A lack of room passes.
                with suppress(errors.ResourceExhausted):
                    await client.dry_run(**plan.options)
            run = await _create_when_there_is_room(client, plan.options | {"labels": {TASK_LABEL: label}})
            environment = cls(client, run)
            await environment._prepare(plan)
        except BaseException:
            await see_through(_discard(client, run), unwinding=True)
            raise
        cls._open[environment] = config
        return {plan.service: environment}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Config, environments: dict[str, SandboxEnvironment], interrupted: bool
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls)._close(destroy=True)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Config, cleanup: bool) -> None:
        left = [environment for environment, its_config in cls._open.items() if its_config == config]
        await asyncio.gather(*(environment._close(destroy=cleanup) for environment in left))
        if left and not cleanup:
            ids = ", ".join(environment.run.id for environment in left)
            log.warning("These Runs stay until their ttl, or `inspect sandbox cleanup sandboxd`: %s", ids)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with AsyncClient() as client:
            # An admin is shown everyone's.
            caller = (await client.get_host()).caller
            own = [
                run for run in await client.list_runs() if TASK_LABEL in run.labels and run.owner == caller
            ]
            for run_id in [id] if id else [run.id for run in own]:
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
        # To Inspect, no timeout means none. And its tools have fixed ones, which a profile may not grant.
        seconds, limit = (
            min(timeout or math.inf, self._longest_timeout),
            SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
        )
        try:
            result = await as_inspect_expects(
                lambda: self.run.exec(
                    cmd, stdin=input, workdir=cwd, env=env, user=user, timeout=seconds, max_output=limit
                ),
                user,
            )
        except errors.InvalidArgument as error:
            # A model has written a NUL, or too much. That must not end its sample.
            if error.field.startswith("command.argv") or error.reason == "MESSAGE_TOO_LARGE":
                return ExecResult(False, 126, "", f"sandboxd: {error}\n")
            raise
        return to_exec_result(result, user)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        await as_inspect_expects(lambda: self.run.files.write(file, contents, user=user), user, file)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        content = await as_inspect_expects(
            lambda: self.run.files.read(file, max_bytes=limit, user=user), user, file
        )
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        words = [
            "sandboxd",
            "exec",
            "-it",
            *(["--user", user] if user else []),
            self.run.id,
            "--",
            "bash",
            "-l",
        ]
        return SandboxConnection(type="sandboxd", command=shlex.join(words))

    def default_polling_interval(self) -> float:
        return 0.2

    async def _prepare(self, plan: Plan) -> None:
        profile = await self.run.get_profile()
        self._longest_timeout = profile.max.timeout.ToTimedelta().total_seconds()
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
        if self in self._open:
            del self._open[self]
            await see_through(_discard(self._client, self.run if destroy else None), unwinding=False)


async def _create_when_there_is_room(client: AsyncClient, options: RunOptions) -> AsyncRun:
    try:
        return await client.create_run(wait=QUIET_WAIT_SECONDS, **options)
    except errors.Error as error:
        if error.retry_after is None:
            raise
        log.warning("A sample waits for room, which --no-sandbox-cleanup would never free: %s", error)
    return await client.create_run(wait=math.inf, **options)


async def _discard(client: AsyncClient, run: AsyncRun | None) -> None:
    async with client:
        if run:
            await run.destroy()
