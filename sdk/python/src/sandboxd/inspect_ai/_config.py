"""Converts a task's sandbox config to a compose service."""

from collections.abc import Mapping
from pathlib import Path

from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_dockerfile

from sandboxd._compose.file import ComposeFile
from sandboxd._compose.parse import parse_service
from sandboxd._compose.service import SandboxdConfig, Service

METADATA_PREFIX = "SAMPLE_METADATA_"


def read_common_service(config: SandboxEnvironmentConfigType | None) -> Service | None:
    """Checks the config. Returns its service if it has one that does not depend on a sample's metadata."""
    if config is None or isinstance(config, SandboxdConfig) or METADATA_PREFIX in str(_read(config).keys):
        return None
    return read_service(config, {})


def read_service(config: SandboxEnvironmentConfigType, metadata: Mapping[str, object]) -> Service:
    """Returns the service for one sample, with its metadata named as Inspect's Docker provider names it."""
    # As with that provider, only a compose file can refer to the metadata.
    variables = {
        METADATA_PREFIX + str(key).replace(" ", "_").upper(): str(value)
        for key, value in (metadata.items() if isinstance(config, str) else ())
    }
    return parse_service(_read(config), variables)


def _read(config: SandboxEnvironmentConfigType) -> ComposeFile:
    if isinstance(config, ComposeConfig):
        document = config.model_dump(by_alias=True, exclude_none=True)
        return ComposeFile.from_document(document, "the compose config", Path.cwd())
    if not isinstance(config, str):
        raise ValueError(f"sandboxd takes a compose file or a SandboxdConfig, not {type(config).__name__}")
    path = Path(config)
    if not is_dockerfile(config):
        return ComposeFile.load(path)
    # Inspect's Docker provider gives a bare Dockerfile these settings.
    build = {"dockerfile": path.name.replace("$", "$$")}
    service = {"build": build, "command": "tail -f /dev/null", "network_mode": "none"}
    return ComposeFile.from_document({"services": {"default": service}}, config, path.absolute().parent)
