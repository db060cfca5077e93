"""A compose file of one service, as a plan. Whatever a Run would not do as Docker does is refused by name."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_dockerfile

from sandboxd import Mount, RunOptions
from sandboxd._options import to_size
from sandboxd.inspect_ai._config import Plan, SandboxdConfig
from sandboxd.inspect_ai._variables import check_paths, for_sample, interpolate

T = TypeVar("T")

HONOURED = {
    "image", "command", "entrypoint", "working_dir", "user", "environment", "volumes", "network_mode", "tty",
    "stdin_open", "cpus", "mem_limit", "pids_limit", "x-local", "x-sandboxd",
    "deploy.resources.limits.cpus", "deploy.resources.limits.memory", "deploy.resources.limits.pids",
}  # fmt: skip
# A Run always has an init, has no neighbour to expose a port to, and is discarded with all its files.
WITHOUT_EFFECT = {"init", "expose", "stop_grace_period"}
ADVICE = {
    "build": "build it, import it with `sandboxd image import`, and name it in `image`",
    "network_mode": "only `none` is known; list hosts in `x-sandboxd.allow`",
    "networks": "list hosts in `x-sandboxd.allow`",
    "env_file": "use `environment`",
    "healthcheck": "wait in the sample's setup script",
}


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as they were written. PyYAML would make 60050 of the user 1000:50, and False of NO."""

    yaml_implicit_resolvers = {
        first: [resolver for resolver in resolvers if resolver[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def check(config: SandboxEnvironmentConfigType | None) -> None:
    """As far as that can be done without a sample's variables."""
    if config is not None and not isinstance(config, SandboxdConfig):
        _read(config)


def plan_for(config: SandboxEnvironmentConfigType | None, metadata: Mapping[str, object]) -> Plan:
    if config is None or isinstance(config, SandboxdConfig):
        return Plan(config.to_options() if config else {})
    name, service, folder = _read(config)
    # As with Docker, only a file can name a sample's metadata.
    variables = for_sample(metadata if isinstance(config, str) else {})
    try:
        check_paths(service.get("volumes"), variables)
        return _plan(name, interpolate(service, variables), folder, variables)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{_label(config)}: services.{name}: {error}") from error


def _label(config: object) -> str:
    return config if isinstance(config, str) else "the compose config"


def _read(config: SandboxEnvironmentConfigType) -> tuple[str, dict[str, Any], Path]:
    """The service's name, its keys, and the folder that its paths start from."""
    if isinstance(config, ComposeConfig):
        document, folder = config.model_dump(by_alias=True, exclude_none=True), Path.cwd()
    elif not isinstance(config, str):
        raise ValueError(f"sandboxd takes a compose file or a SandboxdConfig, and no {type(config).__name__}")
    elif is_dockerfile(config):
        raise ValueError(f"{config}: sandboxd builds no image; {ADVICE['build']} of a compose file")
    else:
        document, folder = _load(Path(config)), Path(config).resolve().parent
    services = document.get("services") if isinstance(document, dict) else None
    if not (
        services and isinstance(services, dict) and all(isinstance(keys, dict) for keys in services.values())
    ):
        raise ValueError(f"{_label(config)}: it needs `services`, with one service")
    if len(services) > 1:
        raise ValueError(
            f"{_label(config)}: sandboxd runs one service, and it has {', '.join(map(str, services))}"
        )
    [(name, service)] = services.items()
    refused = [
        str(key) for key in document if key not in ("services", "version", "name") and not _is_foreign(key)
    ]
    for key in _unknown_keys(service):
        refused.append(f"services.{name}.{key}" + (f" ({ADVICE[key]})" if key in ADVICE else ""))
    if refused:
        raise ValueError(f"{_label(config)}: sandboxd cannot honour {'; '.join(refused)}")
    if not service.get("image"):
        raise ValueError(f"{_label(config)}: services.{name} needs an `image`")
    return str(name), service, folder


def _load(file: Path) -> Any:
    # As a stream, so that an error names the file.
    with file.open("rb") as stream:
        return yaml.load(stream, _TextLoader)


def _is_foreign(key: object) -> bool:
    """Another program's extension is meant to be ignored. One that looks like ours is a mistake."""
    return str(key).startswith("x-") and not str(key).startswith("x-sandbox")


def _unknown_keys(table: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in table.items():
        path = f"{prefix}{key}"
        if isinstance(value, dict) and any(known.startswith(f"{path}.") for known in HONOURED):
            yield from _unknown_keys(value, f"{path}.")
        elif path == "network_mode" and value != "none":
            yield path
        elif (path not in HONOURED | WITHOUT_EFFECT or "." in str(key)) and not _is_foreign(key):
            yield path


def _plan(name: str, service: dict[str, Any], folder: Path, variables: Mapping[str, str]) -> Plan:
    limits = service.get("deploy", {}).get("resources", {}).get("limits", {})

    def cap(key: str, other_key: str, parse: Callable[[Any], T]) -> T | None:
        values = {parse(value) for value in (service.get(key), limits.get(other_key)) if value is not None}
        if len(values) > 1:
            raise ValueError(f"`{key}` contradicts `deploy.resources.limits.{other_key}`; leave one out")
        return next(iter(values), None)

    image, own = str(service["image"]), SandboxdConfig.model_validate(service.get("x-sandboxd") or {})
    is_offline, is_local = "network_mode" in service, _flag(service, "x-local")
    if own.image or own.snapshot:
        raise ValueError("`x-sandboxd` takes no image and no snapshot beside the service's `image`")
    if is_offline and (own.allow or own.host_ports):
        raise ValueError("`network_mode: none` contradicts the hosts in `x-sandboxd`; leave one out")
    options: RunOptions = {
        # To sandboxd, one bare word is a local name that is never pulled.
        "image": image if is_local or set(image) & set(":/@") else f"{image}:latest",
        "cpus": cap("cpus", "cpus", float),
        "memory": cap("mem_limit", "memory", to_size),
        "pids": cap("pids_limit", "pids", int),
        "user": service.get("user"),
        "fallback_user": "0",
        "workdir": service.get("working_dir"),
        "env": _environment(service.get("environment") or {}, variables),
        "mounts": [_mount(volume, folder) for volume in service.get("volumes") or []],
    }
    return Plan(
        options | own.to_options(),
        service=name,
        is_service=True,
        entrypoint=_words(service.get("entrypoint")),
        command=_words(service.get("command")),
        has_terminal=_flag(service, "tty"),
        keeps_stdin_open=_flag(service, "stdin_open"),
        is_offline=is_offline,
        must_not_pull=is_local,
    )


def _words(command: str | list[str] | None) -> list[str] | None:
    return shlex.split(command) if isinstance(command, str) else command


def _flag(table: Mapping[Any, Any], key: str) -> bool:
    text = str(table.get(key) or False).lower()
    if text not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError(f"`{key}` must be true or false, and is {table[key]!r}")
    return text in ("true", "yes", "on")


def _environment(entries: dict[str, Any] | list[str], variables: Mapping[str, str]) -> dict[str, str]:
    """A name with no value is passed on, if it is set."""
    if isinstance(entries, list) and all(isinstance(entry, str) for entry in entries):
        parts = (entry.partition("=") for entry in entries)
        entries = {name: value if equals else None for name, equals, value in parts}
    elif not isinstance(entries, dict):
        raise ValueError("`environment` must be a mapping, or a list of NAME=VALUE")
    values = {str(name): variables.get(name) if value is None else value for name, value in entries.items()}
    return {name: str(value) for name, value in values.items() if value is not None}


def _mount(volume: object, folder: Path) -> Mount:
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
            writable = not _flag(rest, "read_only")
        case _:
            raise ValueError(
                f"sandboxd cannot honour the volume {volume!r}; it takes a host path, a target and ro or rw"
            )
    return Mount(os.path.normpath(folder / os.path.expanduser(source)), target, writable)
