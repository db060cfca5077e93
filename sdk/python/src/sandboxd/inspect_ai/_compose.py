"""Converts a task's sandbox config, usually a compose file with one service, to a `RunPlan`.

If a Run cannot do what Docker would do for a key, the key is rejected with an error that names it.
"""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_dockerfile

from sandboxd import Mount, RunOptions
from sandboxd._arguments import to_size
from sandboxd.inspect_ai._config import RunPlan, SandboxdConfig
from sandboxd.inspect_ai._variables import check_volume_variables, interpolate, sample_variables

T = TypeVar("T")

SUPPORTED_KEYS = {
    "image", "command", "entrypoint", "working_dir", "user", "environment", "volumes", "network_mode", "tty",
    "stdin_open", "cpus", "mem_limit", "pids_limit", "x-local", "x-sandboxd",
    "deploy.resources.limits.cpus", "deploy.resources.limits.memory", "deploy.resources.limits.pids",
}  # fmt: skip
# These keys have no effect: a Run always has an init process, has no other service to expose a port to, and
# is discarded with all its files.
IGNORED_KEYS = {"init", "expose", "stop_grace_period"}
ADVICE = {
    "build": "build it, import it with `sandboxd image import`, and name it in `image`",
    "network_mode": "only `none` is known; list hosts in `x-sandboxd.allow`",
    "networks": "list hosts in `x-sandboxd.allow`",
    "env_file": "use `environment`",
    "healthcheck": "wait in the sample's setup script",
}


class _TextLoader(yaml.SafeLoader):
    """Loads scalars as strings. By default PyYAML reads the user 1000:50 as 60050, and NO as False."""

    yaml_implicit_resolvers = {
        first: [resolver for resolver in resolvers if resolver[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def check(config: SandboxEnvironmentConfigType | None) -> None:
    """Validates the config, as far as that is possible without a sample's variables."""
    if config is not None and not isinstance(config, SandboxdConfig):
        _read_service(config)


def make_plan(config: SandboxEnvironmentConfigType | None, metadata: Mapping[str, object]) -> RunPlan:
    """Returns the plan for one sample, with the sample's metadata substituted into the config."""
    if config is None or isinstance(config, SandboxdConfig):
        return RunPlan(config.to_options() if config else {})
    name, service, folder = _read_service(config)
    # As with Inspect's Docker provider, only a compose file can refer to a sample's metadata.
    variables = sample_variables(metadata if isinstance(config, str) else {})
    try:
        check_volume_variables(service.get("volumes"), variables)
        return _build_plan(name, interpolate(service, variables), folder, variables)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{_describe_config(config)}: services.{name}: {error}") from error


def _describe_config(config: object) -> str:
    return config if isinstance(config, str) else "the compose config"


def _read_service(config: SandboxEnvironmentConfigType) -> tuple[str, dict[str, Any], Path]:
    """Returns the service's name, its settings, and the folder that its paths are relative to."""
    if isinstance(config, ComposeConfig):
        document, folder = config.model_dump(by_alias=True, exclude_none=True), Path.cwd()
    elif not isinstance(config, str):
        raise ValueError(f"sandboxd takes a compose file or a SandboxdConfig, not {type(config).__name__}")
    elif is_dockerfile(config):
        raise ValueError(f"{config}: sandboxd builds no image; {ADVICE['build']} of a compose file")
    else:
        document, folder = _load_yaml(Path(config)), Path(config).resolve().parent
    services = document.get("services") if isinstance(document, dict) else None
    if not (
        services and isinstance(services, dict) and all(isinstance(keys, dict) for keys in services.values())
    ):
        raise ValueError(f"{_describe_config(config)}: it needs `services`, with one service")
    if len(services) > 1:
        raise ValueError(
            f"{_describe_config(config)}: sandboxd runs one service, "
            f"and it has {', '.join(map(str, services))}"
        )
    [(name, service)] = services.items()
    refused = [
        str(key)
        for key in document
        if key not in ("services", "version", "name") and not _is_foreign_extension(key)
    ]
    for key in _unknown_keys(service):
        refused.append(f"services.{name}.{key}" + (f" ({ADVICE[key]})" if key in ADVICE else ""))
    if refused:
        raise ValueError(f"{_describe_config(config)}: sandboxd cannot honour {'; '.join(refused)}")
    if not service.get("image"):
        raise ValueError(f"{_describe_config(config)}: services.{name} needs an `image`")
    return str(name), service, folder


def _load_yaml(file: Path) -> Any:
    # Pass a stream, so that a parse error names the file.
    with file.open("rb") as stream:
        return yaml.load(stream, _TextLoader)


def _is_foreign_extension(key: object) -> bool:
    """Returns whether `key` is another program's extension, which is ignored.

    An unknown key that starts with `x-sandbox` is probably a typo, so it does not count.
    """
    return str(key).startswith("x-") and not str(key).startswith("x-sandbox")


def _unknown_keys(table: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in table.items():
        path = f"{prefix}{key}"
        if isinstance(value, dict) and any(known.startswith(f"{path}.") for known in SUPPORTED_KEYS):
            yield from _unknown_keys(value, f"{path}.")
        elif path == "network_mode" and value != "none":
            yield path
        elif (path not in SUPPORTED_KEYS | IGNORED_KEYS or "." in str(key)) and not _is_foreign_extension(
            key
        ):
            yield path


def _build_plan(name: str, service: dict[str, Any], folder: Path, variables: Mapping[str, str]) -> RunPlan:
    limits = service.get("deploy", {}).get("resources", {}).get("limits", {})

    def cap(key: str, limits_key: str, parse: Callable[[Any], T]) -> T | None:
        """Returns a cap that may be set on the service or under `deploy.resources.limits`."""
        values = {parse(value) for value in (service.get(key), limits.get(limits_key)) if value is not None}
        if len(values) > 1:
            raise ValueError(f"`{key}` contradicts `deploy.resources.limits.{limits_key}`; leave one out")
        return next(iter(values), None)

    image, extension = str(service["image"]), SandboxdConfig.model_validate(service.get("x-sandboxd") or {})
    is_offline, is_local = "network_mode" in service, _parse_bool(service, "x-local")
    if extension.image or extension.snapshot:
        raise ValueError("`x-sandboxd` takes no image and no snapshot beside the service's `image`")
    if is_offline and (extension.allow or extension.host_ports):
        raise ValueError("`network_mode: none` contradicts the hosts in `x-sandboxd`; leave one out")
    options: RunOptions = {
        # sandboxd treats a name with no tag or registry as a local image, which it never pulls.
        "image": image if is_local or set(image) & set(":/@") else f"{image}:latest",
        "cpus": cap("cpus", "cpus", float),
        "memory": cap("mem_limit", "memory", lambda size: to_size("mem_limit", size)),
        "pids": cap("pids_limit", "pids", int),
        "user": service.get("user"),
        "fallback_user": "0",
        "workdir": service.get("working_dir"),
        "env": _parse_environment(service.get("environment") or {}, variables),
        "mounts": [_parse_mount(volume, folder) for volume in service.get("volumes") or []],
    }
    return RunPlan(
        options | extension.to_options(),
        service=name,
        is_service=True,
        entrypoint=_split_command(service.get("entrypoint")),
        command=_split_command(service.get("command")),
        has_terminal=_parse_bool(service, "tty"),
        keeps_stdin_open=_parse_bool(service, "stdin_open"),
        is_offline=is_offline,
        must_not_pull=is_local,
    )


def _split_command(command: str | list[str] | None) -> list[str] | None:
    return shlex.split(command) if isinstance(command, str) else command


def _parse_bool(table: Mapping[Any, Any], key: str) -> bool:
    text = str(table.get(key) or False).lower()
    if text not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError(f"`{key}` must be true or false, and is {table[key]!r}")
    return text in ("true", "yes", "on")


def _parse_environment(entries: dict[str, Any] | list[str], variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the service's environment. A name without a value takes it from `variables`, if it is set."""
    if isinstance(entries, list) and all(isinstance(entry, str) for entry in entries):
        parts = (entry.partition("=") for entry in entries)
        entries = {name: value if equals else None for name, equals, value in parts}
    elif not isinstance(entries, dict):
        raise ValueError("`environment` must be a mapping, or a list of NAME=VALUE")
    values = {str(name): variables.get(name) if value is None else value for name, value in entries.items()}
    return {name: str(value) for name, value in values.items() if value is not None}


def _parse_mount(volume: object, folder: Path) -> Mount:
    match volume.split(":") if isinstance(volume, str) else volume:
        case [str(source), str(target), *mode] if source[:1] in ("/", ".", "~") and mode in (
            [],
            ["ro"],
            ["rw"],
        ):
            writable = mode != ["ro"]
        case {"type": "bind", "source": str(source), "target": str(target), **rest} if rest.keys() <= {
            "read_only"
        }:
            writable = not _parse_bool(rest, "read_only")
        case _:
            raise ValueError(
                f"sandboxd cannot honour the volume {volume!r}; it takes a host path, a target and ro or rw"
            )
    return Mount(os.path.normpath(folder / os.path.expanduser(source)), target, writable)
