"""Implements Harbor's `BaseEnvironment` interface, with one Run for each service of a task."""

import asyncio
import functools
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode
from harbor.models.trial.paths import EnvironmentPaths
from harbor.utils.logger import logger as job_logger

from sandboxd import AsyncClient, AsyncRun, Client, errors, v1
from sandboxd._aio.tasks import run_shielded
from sandboxd._compose import Differences, Launcher, Project, Stack
from sandboxd._compose.caps import GenerousCaps
from sandboxd._compose.service import OPEN_NETWORK_VARIABLE
from sandboxd.harbor import _files, _images, _report
from sandboxd.harbor._egress import ServiceEgress, refuse_private_addresses
from sandboxd.harbor._exec import execute, to_exec_result
from sandboxd.harbor._project import Definition, SandboxdOptions, to_project
from sandboxd.harbor._unfiltered import Restorer

SESSION_LABEL = "harbor/session"

# All trials share the choice of caps, so that a task's reward does not depend on when its trial starts.
_caps = GenerousCaps(job_logger.warning)


class SandboxdEnvironment(BaseEnvironment):
    """A Harbor environment that behaves like Harbor's own for Docker, but is made of Runs."""

    options_model = SandboxdOptions
    options: SandboxdOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stack: Stack | None = None
        self._egress: dict[str, ServiceEgress] = {}
        self._cleanup = AsyncExitStack()
        self._differences = Differences()
        self._left_out: list[str] = []
        self._restorer = Restorer()

    @staticmethod
    def type() -> str:
        return "sandboxd"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            network_allowlist_ipv6_cidrs=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        """Checks the options and the daemon before a job starts."""
        options = cls._parse_options_model(SandboxdOptions, kwargs)
        try:
            with Client() as client:
                profiles = [profile.name for profile in client.list_profiles()]
        except errors.Error as error:
            raise SystemExit(f"sandboxd: {error}") from error
        if options.profile and options.profile not in profiles:
            raise SystemExit(f"sandboxd: there is no profile {options.profile!r} that you may use")

    async def start(self, force_build: bool) -> None:
        """Builds or pulls the images, starts the services, and waits until they are healthy."""
        project = to_project(self._definition(force_build), self.options, self.logger)
        policies = [self.network_policy, *self._phase_network_policies]
        if not self.options.trust_tasks:
            refuse_private_addresses(policies, self.options.allow)
        self._warn_if_closed(project, policies)
        self._egress = {name: ServiceEgress(each, policies[0]) for name, each in project.services.items()}
        # Harbor calls `stop` even if this method fails, and `stop` undoes these steps in reverse.
        client = AsyncClient()
        self._cleanup.push_async_callback(client.close)
        for egress in self._egress.values():
            await egress.check(client, policies)
        prefix = _images.new_prefix()
        self._cleanup.push_async_callback(_images.release, client, prefix)
        launcher = Launcher(prefix, functools.partial(self.logger.debug, "%s"), _caps)
        self._stack = await launcher.start(client, project, labels={SESSION_LABEL: self.session_id})
        self._differences.private_names = self._stack.differences[MAIN_SERVICE_NAME].private_names
        self._cleanup.push_async_callback(self._stack.stop)
        self._cleanup.push_async_callback(self._report_differences, self._stack)
        await self._upload_environment_dir_after_start()
        await self._create_log_folders()

    async def stop(self, delete: bool) -> None:
        """Destroys the Runs and removes the built images. The steps of the builds stay cached."""
        await run_shielded(self._cleanup.aclose(), unwinding=False)

    async def stop_service(self, service: str) -> None:
        await self._record_denials(service)
        del self._egress[service]
        await self._started().stop_service(service)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        argv, workdir = ["bash", "-c", command], cwd or self.task_env_config.workdir
        return await self._exec(
            None, argv, workdir, self._merge_env(env), timeout_sec, self._resolve_user(user)
        )

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        # A sidecar may lack bash, and gets none of the main service's defaults.
        return await self._exec(service, ["sh", "-c", command], cwd, env, timeout_sec, user)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._upload(_files.upload_file(self.get_run(), Path(source_path), target_path, self._restorer))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._upload(_files.upload_folder(self.get_run(), Path(source_dir), target_dir, self._restorer))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        run, target = self.get_run(service), Path(target_path)
        trial = self.trial_paths.trial_dir if self._is_artifact(target) else None
        try:
            self._left_out += await _files.download_file(run, source_path, target, trial=trial)
        except errors.PermissionDenied:
            # Harbor goes on without the file, and shows no warning.
            self._left_out.append(source_path)
            raise

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        run, target = self.get_run(service), Path(target_dir)
        is_artifact = self._is_artifact(target)
        self._left_out += await _files.download_folder(run, source_dir, target, is_artifact=is_artifact)

    async def service_download_dir_with_exclusions(self, *, target_dir: Path | str, **options: Any) -> None:
        try:
            await super().service_download_dir_with_exclusions(target_dir=target_dir, **options)
        finally:
            _files.remove_forged_archives(Path(target_dir))

    async def download_dir_filtered(self, *, target_dir: Path | str, **options: Any) -> None:
        try:
            await super().download_dir_filtered(target_dir=target_dir, **options)
        finally:
            _files.remove_forged_archives(Path(target_dir))

    async def attach(self) -> None:
        """Opens a shell in the main service, with the `sandboxd` command."""
        workdir = ["--workdir", self.task_env_config.workdir] if self.task_env_config.workdir else []
        argv = ["sandboxd", "exec", "-it", *workdir, self.get_run().id, "--", "bash"]
        await (await asyncio.create_subprocess_exec(*argv)).wait()

    def get_run(self, service: str | None = None) -> AsyncRun:
        """Returns a service's Run, for features that Harbor's interface lacks, such as snapshots."""
        runs, name = self._started().runs, service or MAIN_SERVICE_NAME
        if name not in self._egress:
            raise ValueError(f"there is no running service {name!r}; the services are {list(self._egress)}")
        return runs[name]

    @property
    def _uses_compose(self) -> bool:
        return (self.environment_dir / COMPOSE_FILE_NAME).exists() or bool(self.extra_docker_compose_paths)

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    def _validate_gpu_support(self) -> None:
        if self._effective_gpus:
            raise RuntimeError(
                f"The task {self.environment_name} needs a GPU, and a Run has none. Leave the task out with "
                "--exclude-task-name, pass --override-gpus 0 if it can do without, or use Docker for it."
            )

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        for service, egress in self._egress.items():
            await self._record_denials(service)
            await egress.switch(self.get_run(service), network_policy)

    def _definition(self, force_build: bool) -> Definition:
        image, folder = self.task_env_config.docker_image, self.environment_dir.resolve()
        is_prebuilt = should_use_prebuilt_docker_image(folder, docker_image=image, force_build=force_build)
        return Definition(
            folder=folder,
            content_hash=self.environment_id,
            prebuilt_image=image if is_prebuilt else None,
            extra_files=self.extra_docker_compose_paths,
            env=self._startup_env(),
            mounts=self._host_mounts,
            cpus=self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT),
            memory_mb=self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT),
            storage_mb=self._effective_storage_mb,
        )

    def _warn_if_closed(self, project: Project, policies: list[NetworkPolicy]) -> None:
        if not project.is_network_open and any(each.network_mode is NetworkMode.PUBLIC for each in policies):
            _warn_once(
                "sandboxd: a task asks for the public network, but gets only the hosts that the profile or "
                f"--ek allow=HOST lists. Set {OPEN_NETWORK_VARIABLE}=1 to allow every public host."
            )

    async def _create_log_folders(self) -> None:
        # The folders become writable for everyone, which must not happen to the user's own mounts.
        paths, mounted = EnvironmentPaths(), {mount["target"] for mount in self._host_mounts}
        defaults = [str(paths.agent_dir), str(paths.verifier_dir), str(paths.artifacts_dir)]
        result = await self.ensure_dirs(
            [path for path in self._mount_targets() or defaults if path not in mounted]
        )
        if result and result.return_code:
            raise RuntimeError(f"cannot create Harbor's log folders with bash: {result.stdout!r}")

    def _started(self) -> Stack:
        if self._stack is None:
            raise RuntimeError("the environment is not running")
        return self._stack

    async def _exec(
        self,
        service: str | None,
        argv: list[str],
        workdir: str | None,
        env: dict[str, str] | None,
        timeout_sec: int | None,
        user: str | int | None,
    ) -> ExecResult:
        run, egress = self.get_run(service), self._egress[service or MAIN_SERVICE_NAME]
        name = None if user is None else str(user)
        result = await execute(
            run, argv, timeout_sec, self._output_callback(), workdir=workdir, env=env, user=name
        )
        if result.remark:
            self.logger.debug("sandboxd: %s", result.remark)
        denials = egress.unexpected(result.call.result.denials)
        result.call.result.ClearField("denials")
        self._differences.add_result(result, is_timeout_capped=False)
        self._differences.add_usage(v1.RunUsage(denials=denials))
        if result.raw_stdout.missing_bytes:
            self._differences.caps.add("output")
        return to_exec_result(result)

    def _is_artifact(self, path: Path) -> bool:
        trial = self.trial_paths.trial_dir
        # Each step of a task has a folder of artifacts too.
        return path.is_relative_to(trial) and "artifacts" in path.relative_to(trial).parts

    async def _upload(self, transfer: Awaitable[None]) -> None:
        try:
            await transfer
        except errors.Error as error:
            if error.reason == "DISK_FULL":
                self._differences.caps.add("disk")
            raise

    async def _record_denials(self, service: str) -> None:
        """Records what the service was denied outside of the commands that Harbor waited for."""
        # The Run may have ended, and what its calls have reported is then all that is known.
        with suppress(errors.Error):
            usage = (await self.get_run(service).refresh()).usage
            denials = self._egress[service].newly_unexpected(usage)
            self._differences.add_usage(v1.RunUsage(denials=denials))

    async def _report_differences(self, stack: Stack) -> None:
        for service in self._egress:
            await self._record_denials(service)
        # The stack's own list of denied hosts is not used, because it knows nothing of the policy's phases.
        of_services = await stack.collect_differences()
        self._differences.caps |= of_services.caps
        self._differences.failures |= of_services.failures
        _report.record(self.trial_paths.trial_dir.name, self._differences, self._left_out, self.logger)
        self._stack = None


@functools.cache
def _warn_once(message: str) -> None:
    job_logger.warning(message)
