"""Rewrites a service's keys in their long syntax, with absolute paths, so that files can be merged."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandboxd._compose.env_file import read_env_file
from sandboxd._compose.values import as_list, as_mapping, as_text, as_texts, get_bool, get_text

# The options of a volume's short syntax. All but the first two have no effect in a Run.
VOLUME_OPTIONS = {"ro", "nocopy", "rw", "z", "Z", "cached", "delegated", "consistent", "rprivate"}


@dataclass(eq=False)
class EnvFile:
    """An entry of `env_file`. It is read later, because a service that is never started may lack its file."""

    path: Path
    is_required: bool
    variables: Mapping[str, str]

    def read(self) -> dict[str, str]:
        if not self.path.exists() and self.is_required:
            raise ValueError(f"the `env_file` {self.path} does not exist")
        return read_env_file(self.path, self.variables) if self.path.exists() else {}


def normalize(service: dict[str, Any], folder: Path, variables: Mapping[str, str]) -> dict[str, Any]:
    """Returns the service in its long syntax. Relative paths start from `folder`."""
    converters: dict[str, Callable[[Any], Any]] = {
        "build": lambda value: _build(value, folder, variables),
        "depends_on": lambda value: _by_name("depends_on", value),
        "env_file": lambda value: [_env_file(entry, folder, variables) for entry in as_list(value)],
        "environment": lambda value: _variables("environment", value, variables),
        "extra_hosts": _extra_hosts,
        "networks": lambda value: _by_name("networks", value),
        "tmpfs": lambda value: as_texts("tmpfs", value),
        "volumes": lambda value: _by_target([_volume(entry, folder) for entry in as_list(value)]),
    }
    return {
        key: converters[key](value) if key in converters else value
        for key, value in service.items()
        if not (value is None and key in converters)
    }


def resolve(folder: Path, path: str) -> Path:
    return Path(os.path.normpath(folder / os.path.expanduser(path)))


def _build(build: object, folder: Path, variables: Mapping[str, str]) -> dict[str, Any]:
    keys = {"context": build} if isinstance(build, str) else as_mapping("build", build)
    if context := get_text(keys, "context"):
        keys["context"] = str(resolve(folder, context))
    return keys | {"args": _variables("build.args", keys.get("args"), variables), "x-folder": str(folder)}


def _by_name(key: str, value: object) -> dict[str, Any]:
    entries = value if isinstance(value, dict) else dict.fromkeys(as_texts(key, value))
    return {name: as_mapping(f"{key}.{name}", keys) for name, keys in entries.items()}


def _variables(key: str, entries: object, variables: Mapping[str, str]) -> dict[str, str | None]:
    """Parses names with values. A name without a value takes it from `variables`, or else gets None."""
    if isinstance(entries, list) and all(isinstance(entry, str) for entry in entries):
        parts = (entry.partition("=") for entry in entries)
        entries = {name: value if equals else None for name, equals, value in parts}
    elif not isinstance(entries, dict | None):
        raise ValueError(f"`{key}` must be a mapping, or a list of NAME=VALUE")
    return {
        name: variables.get(name) if value is None else as_text(f"{key}.{name}", value)
        for name, value in as_mapping(key, entries).items()
    }


def _env_file(entry: object, folder: Path, variables: Mapping[str, str]) -> EnvFile:
    keys = entry if isinstance(entry, dict) else {"path": entry}
    if "path" not in keys or keys.keys() - {"path", "required"}:
        raise ValueError(f"`env_file` takes a `path` and `required`, and has {entry!r}")
    path = resolve(folder, as_text("env_file", keys["path"]))
    return EnvFile(path, get_bool(keys, "required", True), variables)


def _extra_hosts(hosts: object) -> dict[str, str]:
    if isinstance(hosts, dict):
        return {name: as_text(f"extra_hosts.{name}", address) for name, address in hosts.items()}
    entries = [re.split("[=:]", entry, maxsplit=1) for entry in as_texts("extra_hosts", hosts)]
    if any(len(entry) != 2 for entry in entries):
        raise ValueError("`extra_hosts` must be a mapping, or a list of NAME=ADDRESS")
    return dict(entries)


def _by_target(volumes: list[dict[str, Any]]) -> dict[str, Any]:
    return {volume["target"]: volume for volume in volumes}


def _volume(volume: object, folder: Path) -> dict[str, Any]:
    keys = volume if isinstance(volume, dict) else _short_volume(as_text("volumes", volume))
    keys = {"type": "volume", "source": None, "read_only": None} | keys
    keys["target"] = os.path.normpath(as_text("volumes.target", keys.get("target")))
    if keys["type"] == "bind":
        keys["source"] = str(resolve(folder, as_text("volumes.source", keys["source"] or None)))
    return keys


def _short_volume(text: str) -> dict[str, Any]:
    match text.split(":"):
        case [target]:
            return {"target": target}
        case [source, target, *rest] if source and len(rest) <= 1:
            options = set(rest[0].split(",") if rest else ())
            if options <= VOLUME_OPTIONS:
                kind = "bind" if source.startswith(("/", ".", "~")) else "volume"
                flags = {"read_only": str("ro" in options), "volume": {"nocopy": str("nocopy" in options)}}
                return {"type": kind, "source": source, "target": target, **flags}
    raise ValueError(f"sandboxd cannot honour the volume {text!r}; it takes a source, a target and ro or rw")
