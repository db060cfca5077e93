"""Converts the keys of a compose service to a `Service`, as the Compose specification defines them."""

import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from sandboxd import BuildOptions, Mount, RunOptions
from sandboxd._arguments import to_seconds, to_size
from sandboxd._compose.env_file import read_env_file
from sandboxd._compose.file import ComposeFile
from sandboxd._compose.service import OPEN_NETWORK_VARIABLE, Build, Healthcheck, SandboxdConfig, Service
from sandboxd._compose.variables import check_path_variables, interpolate, used_names

T = TypeVar("T")

EVERY_PUBLIC_HOST = "*:*"


def parse_service(file: ComposeFile, untrusted: Mapping[str, str]) -> Service:
    """Converts the file's service. It sees this process's variables, and a dataset's `untrusted` ones."""
    keys, build, variables = file.keys, file.keys.get("build"), {**os.environ, **untrusted}
    build_paths = [build.get("context"), build.get("dockerfile")] if isinstance(build, dict) else build
    try:
        # That file often holds a user's keys for other programs, so it is read only if it is needed.
        if used_names(keys) - variables.keys() and (file.folder / ".env").is_file():
            variables = read_env_file(file.folder / ".env", variables) | variables
        # The daemon checks a volume against the profile, but this process reads the other paths itself.
        check_path_variables(keys.get("volumes"), untrusted, must_be_relative=False)
        check_path_variables([keys.get("env_file"), build_paths], untrusted, must_be_relative=True)
        return _parse(file.service_name, interpolate(keys, variables), file.folder, variables)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file.description}: services.{file.service_name}: {error}") from error


def _parse(name: str, service: dict[str, Any], folder: Path, variables: Mapping[str, str]) -> Service:
    limits = service.get("deploy", {}).get("resources", {}).get("limits", {})

    def cap(key: str, limits_key: str, parse: Callable[[Any], T]) -> T | None:
        """Returns a cap that may be set on the service or under `deploy.resources.limits`."""
        values = {parse(value) for value in (service.get(key), limits.get(limits_key)) if value is not None}
        if len(values) > 1:
            raise ValueError(f"`{key}` contradicts `deploy.resources.limits.{limits_key}`; leave one out")
        return next(iter(values), None)

    image, extension = (
        str(service.get("image")),
        SandboxdConfig.model_validate(service.get("x-sandboxd") or {}),
    )
    is_offline, is_local = "network_mode" in service, _parse_bool(service, "x-local")
    if extension.image or extension.snapshot:
        raise ValueError("`x-sandboxd` takes no image and no snapshot beside the service's `image`")
    if is_offline and (extension.allow or extension.host_ports) and not service.get("build"):
        raise ValueError("`network_mode: none` contradicts the hosts in `x-sandboxd`; leave one out")
    open_network = (EVERY_PUBLIC_HOST,) if _parse_bool(os.environ, OPEN_NETWORK_VARIABLE) else ()
    environment = _read_env_files(service.get("env_file") or [], folder, variables)
    environment |= _parse_variables("environment", service.get("environment") or {}, variables)
    options: RunOptions = {
        # sandboxd treats a name with no tag or registry as a local image, which it never pulls.
        "image": image if is_local or set(image) & set(":/@") else f"{image}:latest",
        "cpus": cap("cpus", "cpus", float),
        "memory": cap("mem_limit", "memory", lambda size: to_size("mem_limit", size)),
        "pids": cap("pids_limit", "pids", int),
        "user": service.get("user"),
        "fallback_user": "0",
        "workdir": service.get("working_dir"),
        "env": environment,
        "mounts": [_parse_mount(volume, folder) for volume in service.get("volumes") or []],
    }
    options |= extension.to_options()
    if is_offline:
        options |= {"allow": (), "host_ports": ()}
    elif open_network:
        options["allow"] = extension.allow + open_network
    # As in Docker, `network_mode` does not apply to the build.
    grants: BuildOptions = {
        "profile": extension.profile,
        "backend": extension.backend,
        "allow": extension.allow + open_network,
        "host_ports": extension.host_ports,
        "secrets": extension.secrets,
    }
    return Service(
        name,
        options,
        build=_parse_build(service["build"], folder, variables, grants) if service.get("build") else None,
        platform=service.get("platform"),
        healthcheck=_parse_healthcheck(service.get("healthcheck") or {}),
        entrypoint=_split_command(service.get("entrypoint")),
        command=_split_command(service.get("command")),
        has_terminal=_parse_bool(service, "tty"),
        keeps_stdin_open=_parse_bool(service, "stdin_open"),
        is_offline=is_offline,
        must_not_pull=is_local,
    )


def _parse_build(build: Any, folder: Path, variables: Mapping[str, str], grants: BuildOptions) -> Build:
    keys = build if isinstance(build, dict) else {"context": build}
    context = _resolve(folder, keys.get("context") or ".")
    if not context.is_dir():
        raise ValueError(f"`build` needs a local folder as its context, and {context} is not one")
    options: BuildOptions = {
        "dockerfile": _resolve(context, keys["dockerfile"]) if keys.get("dockerfile") else None,
        "dockerfile_text": keys.get("dockerfile_inline"),
        "build_args": _parse_variables("build.args", keys.get("args") or {}, variables),
        "target": keys.get("target"),
        "no_cache": _parse_bool(keys, "no_cache"),
    }
    return Build(context, options | grants)


def _parse_healthcheck(keys: dict[str, Any]) -> Healthcheck | None:
    if not keys or _parse_bool(keys, "disable"):
        return None
    match keys.get("test"):
        case ["NONE"]:
            return None
        case str(script) | ["CMD-SHELL", str(script)]:
            argv = ["/bin/sh", "-c", script]
        case ["CMD", *argv] if argv:
            pass
        case _:
            raise ValueError("`healthcheck.test` must be a text, or a list that starts with CMD or CMD-SHELL")

    def seconds(key: str, default: float) -> float:
        return to_seconds(f"healthcheck.{key}", keys.get(key) or 0) or default

    retries = int(keys.get("retries") or 0) or 3
    return Healthcheck(
        argv, seconds("interval", 30), seconds("timeout", 30), retries, seconds("start_period", 0)
    )


def _read_env_files(entries: object, folder: Path, variables: Mapping[str, str]) -> dict[str, str]:
    environment: dict[str, str] = {}
    for entry in entries if isinstance(entries, list) else [entries]:
        keys = entry if isinstance(entry, dict) else {"path": entry}
        if "path" not in keys or keys.keys() - {"path", "required"}:
            raise ValueError(f"`env_file` takes a `path` and `required`, and has {entry!r}")
        path = _resolve(folder, str(keys["path"]))
        if path.exists():
            environment |= read_env_file(path, variables)
        elif _parse_bool({"required": True} | keys, "required"):
            raise ValueError(f"the `env_file` {path} does not exist")
    return environment


def _resolve(folder: Path, path: str) -> Path:
    return Path(os.path.normpath(folder / os.path.expanduser(path)))


def _split_command(command: str | list[str] | None) -> list[str] | None:
    return shlex.split(command) if isinstance(command, str) else command


def _parse_bool(table: Mapping[Any, Any], key: str) -> bool:
    text = str(table.get(key) or False).lower()
    if text not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"`{key}` must be true or false, and is {table[key]!r}")
    return text in ("true", "yes", "on", "1")


def _parse_variables(
    key: str, entries: dict[str, Any] | list[str], variables: Mapping[str, str]
) -> dict[str, str]:
    """Parses names with values. A name without a value takes it from `variables`, if it is set."""
    if isinstance(entries, list) and all(isinstance(entry, str) for entry in entries):
        parts = (entry.partition("=") for entry in entries)
        entries = {name: value if equals else None for name, equals, value in parts}
    elif not isinstance(entries, dict):
        raise ValueError(f"`{key}` must be a mapping, or a list of NAME=VALUE")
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
    return Mount(str(_resolve(folder, source)), target, writable)
