"""Describes a Harbor task as a compose project, from the same layers as Harbor's Docker environment."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments.definition import COMPOSE_FILE_NAME
from harbor.environments.docker.compose_env import (
    ComposeInfraEnvVars,
    legacy_log_mount_env_vars,
    merge_compose_env,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.trial.config import ServiceVolumeConfig
from pydantic import Field, field_validator

from sandboxd import BuildOptions, RunOptions
from sandboxd._compose import ComposeError, Project, load_project
from sandboxd._compose.file import Source
from sandboxd._compose.third_party import check_third_party
from sandboxd._compose.values import NotGranted

# A Run's deadline is extended all the time, so this is how long it outlives a job that was killed.
TTL_SECONDS = 300
TRUST_ADVICE = "If you trust the task, pass --ek trust_tasks=true."


class SandboxdOptions(EnvironmentOptions):
    """The settings that `harbor run --ek NAME=VALUE` accepts. They apply to every service and every build."""

    profile: str | None = Field(default=None, description="The daemon's profile to use.")
    backend: Literal["jail", "microvm"] | None = Field(default=None, description="How to isolate each Run.")
    allow: list[str] = Field(
        default=[], description="Egress rules for builds, and for a task that asks for the public network."
    )
    host_ports: list[int] = Field(
        default=[], description="Ports of the daemon's host, which are granted wherever `allow` is."
    )
    trust_tasks: bool = Field(
        default=False,
        description="Let a task use this machine's files, variables, ports and private addresses.",
    )

    @field_validator("allow", "host_ports", mode="before")
    @classmethod
    def _split_at_commas(cls, value: object) -> object:
        return str(value).split(",") if isinstance(value, str | int) else value


@dataclass(frozen=True)
class Definition:
    """What a task and its trial say about an environment. A limit that is None is not enforced."""

    folder: Path
    content_hash: str
    prebuilt_image: str | None
    extra_files: Sequence[Path]
    env: Mapping[str, str]
    mounts: list[ServiceVolumeConfig]
    cpus: float | None
    memory_mb: int | None
    storage_mb: int | None


def to_project(definition: Definition, options: SandboxdOptions, logger: logging.Logger) -> Project:
    """Returns the project. The task's compose file overrides the defaults, and the trial overrides both."""
    task_file = definition.folder / COMPOSE_FILE_NAME
    of_task: list[Source] = [_document(_defaults(definition)), *([task_file] if task_file.exists() else [])]
    of_trial = _document({"environment": dict(definition.env), "volumes": definition.mounts})
    declared = _variables(definition, logger)
    if not options.trust_tasks:
        _check_task(of_task, definition.folder, declared)
    sources = [*of_task, *definition.extra_files, of_trial]
    project = load_project(sources, folder=definition.folder, variables={**os.environ, **declared})
    if definition.storage_mb:
        project.services[MAIN_SERVICE_NAME].options.setdefault("disk", definition.storage_mb << 20)
    for service in project.services.values():
        if service.ports and not options.trust_tasks:
            # A task could otherwise pose as a local server that its user relies on.
            service.ports = []
            project.warnings.append(f"The ports of the service {service.name} stay private. {TRUST_ADVICE}")
        service.options.setdefault("ttl", TTL_SECONDS)
        service.options |= cast(RunOptions, _overrides(service.options, options))
        if service.build:
            service.build.options |= cast(BuildOptions, _overrides(service.build.options, options))
    return project


def _check_task(sources: list[Source], folder: Path, declared: Mapping[str, str]) -> None:
    root = next((each for each in [folder, *folder.parents] if (each / "task.toml").is_file()), folder)
    try:
        check_third_party(sources, folder=folder, root=root, granted=declared, withheld=os.environ)
    except NotGranted as error:
        raise ComposeError(f"The task's compose file {error}. {TRUST_ADVICE}") from None


def _defaults(definition: Definition) -> dict[str, object]:
    keys: dict[str, object] = {"command": ["sh", "-c", "sleep infinity"]}
    if definition.prebuilt_image:
        keys["image"] = definition.prebuilt_image
    else:
        keys["build"] = {"context": str(definition.folder)}
    if definition.cpus:
        keys["cpus"] = str(definition.cpus)
    if definition.memory_mb:
        keys["mem_limit"] = f"{definition.memory_mb}m"
    return keys


def _document(main_service: dict[str, object]) -> dict[str, Any]:
    return {"services": {MAIN_SERVICE_NAME: _escape(main_service)}}


def _escape(value: object) -> object:
    """Doubles each dollar sign, because Compose would take it for the start of a variable."""
    if isinstance(value, dict):
        return {key: _escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value


def _variables(definition: Definition, logger: logging.Logger) -> dict[str, str]:
    """Returns Harbor's own variables, and those that task.toml and the job declare."""
    from_harbor = ComposeInfraEnvVars(
        main_image_name=f"hb__{definition.content_hash}",
        context_dir=str(definition.folder),
        prebuilt_image_name=definition.prebuilt_image,
        cpus=definition.cpus,
        memory=f"{definition.memory_mb}M" if definition.memory_mb else None,
    ).to_env_dict() | legacy_log_mount_env_vars(definition.mounts, host_value="source")
    return merge_compose_env(base_env={}, user_env=definition.env, infra_env=from_harbor, logger=logger)


def _overrides(own: RunOptions | BuildOptions, options: SandboxdOptions) -> dict[str, object]:
    return options.model_dump(include={"profile", "backend"}, exclude_none=True) | {
        "allow": [*own.get("allow", ()), *options.allow],
        "host_ports": [*own.get("host_ports", ()), *options.host_ports],
    }
