"""Converts a task's sandbox config to a compose project."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_dockerfile

from sandboxd._compose import ComposeError, Project, Service, load_project
from sandboxd._compose.service import SandboxdConfig

Config = SandboxEnvironmentConfigType | None

METADATA_PREFIX = "SAMPLE_METADATA_"


def uses_metadata(config: Config) -> bool:
    """Returns whether each sample has its own project. As with Docker, only a compose file can cause that."""
    if isinstance(config, str) and not is_dockerfile(config):
        with suppress(OSError):
            return METADATA_PREFIX.encode() in Path(config).read_bytes()
    return False


def read_project(config: Config, metadata: Mapping[str, object]) -> Project:
    """Returns the project for one sample, with its metadata named as Inspect's Docker provider names it."""
    if config is None or isinstance(config, SandboxdConfig):
        options = (config or SandboxdConfig()).to_options()
        return Project({"default": Service("default", options, is_plain_run=True)})
    if isinstance(config, ComposeConfig):
        project = load_project([config.model_dump(by_alias=True, exclude_none=True)])
    elif not isinstance(config, str):
        raise ComposeError(f"sandboxd takes a compose file or a SandboxdConfig, not {type(config).__name__}")
    elif is_dockerfile(config):
        # Inspect's Docker provider gives a bare Dockerfile these settings.
        build = {"dockerfile": Path(config).name.replace("$", "$$")}
        service = {"build": build, "command": "tail -f /dev/null", "network_mode": "none"}
        project = load_project([{"services": {"default": service}}], folder=Path(config).parent)
    else:
        variables = {
            METADATA_PREFIX + str(key).replace(" ", "_").upper(): str(value)
            for key, value in (metadata.items() if uses_metadata(config) else ())
        }
        project = load_project([Path(config)], untrusted=variables)
    default_service(project)
    return project


def default_service(project: Project) -> str:
    """Returns the name of the service that `sandbox()` gives."""
    marked = [name for name, service in project.services.items() if service.is_default]
    candidates = marked or [name for name in project.services if name == "default"] or [*project.services]
    if len(candidates) > 1:
        raise ComposeError(
            f"exactly one of the services {', '.join(candidates)} must be named `default` or have `x-default`"
        )
    return candidates[0]
