"""Loads a compose file, and checks its keys.

If a Run cannot do what Docker would do for a key, the key is refused with an error that names it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

SUPPORTED_KEYS = {
    "image", "command", "entrypoint", "working_dir", "user", "environment", "env_file", "volumes", "tty",
    "stdin_open", "cpus", "mem_limit", "pids_limit", "platform", "x-local", "x-sandboxd",
    "build", "build.context", "build.dockerfile", "build.dockerfile_inline", "build.args", "build.target",
    "build.no_cache", "healthcheck.test", "healthcheck.disable", "healthcheck.interval",
    "healthcheck.timeout", "healthcheck.retries", "healthcheck.start_period",
    "deploy.resources.limits.cpus", "deploy.resources.limits.memory", "deploy.resources.limits.pids",
}  # fmt: skip
# These keys have no effect: a Run always has an init process, has no other service to expose a port to, and
# is discarded with all its files. Its health is checked at short intervals in any case.
IGNORED_KEYS = {"init", "expose", "stop_grace_period", "healthcheck.start_interval"}
# These keys are accepted only with the value that describes a Run.
ACCEPTED_VALUES = {"network_mode": "none", "runtime": "runc", "restart": "no", "privileged": "false"}
NO_GPU = "a Run has no GPU; remove the key if the task can do without one, or use Docker for this task"
ADVICE = {
    "network_mode": "only `none` is known; list hosts in `x-sandboxd.allow`",
    "networks": "list hosts in `x-sandboxd.allow`",
    "privileged": "a Run has no privileges on the host; remove the key if root in the Run is enough",
    "deploy.resources.reservations.devices": NO_GPU,
    "gpus": NO_GPU,
    "runtime": NO_GPU,
    "volumes": "a Run cannot use the host's Docker socket; use Docker for this task",
}


class _TextLoader(yaml.SafeLoader):
    """Loads scalars as strings. By default PyYAML reads the user 1000:50 as 60050, and NO as False."""

    yaml_implicit_resolvers = {
        first: [resolver for resolver in resolvers if resolver[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


@dataclass(frozen=True)
class ComposeFile:
    """A compose file whose one service has only supported keys. Its variables are not expanded yet."""

    description: str
    """What errors call the file."""
    folder: Path
    """The folder that relative paths start from."""
    service_name: str
    keys: dict[str, Any]

    @classmethod
    def load(cls, path: Path) -> Self:
        # Pass a stream, so that a parse error names the file.
        with path.open("rb") as stream:
            return cls.from_document(yaml.load(stream, _TextLoader), str(path), path.resolve().parent)

    @classmethod
    def from_document(cls, document: Any, description: str, folder: Path) -> Self:
        services = document.get("services") if isinstance(document, dict) else None
        if not (
            services and isinstance(services, dict) and all(isinstance(s, dict) for s in services.values())
        ):
            raise ValueError(f"{description}: it needs `services`, with one service")
        if len(services) > 1:
            names = ", ".join(map(str, services))
            raise ValueError(f"{description}: sandboxd runs one service, and it has {names}")
        [(name, keys)] = services.items()
        top_keys = (key for key in document if key not in ("services", "version", "name"))
        refused = [str(key) for key in top_keys if not _is_foreign_extension(key)]
        for key in _refused_keys(keys):
            refused.append(f"services.{name}.{key}" + (f" ({ADVICE[key]})" if key in ADVICE else ""))
        if refused:
            raise ValueError(f"{description}: sandboxd cannot honour {'; '.join(refused)}")
        if not (keys.get("image") or keys.get("build")):
            raise ValueError(f"{description}: services.{name} needs an `image` or a `build`")
        return cls(description, folder, str(name), keys)


def _is_foreign_extension(key: object) -> bool:
    """Returns whether `key` is another program's extension, which is ignored.

    An unknown key that starts with `x-sandbox` is probably a typo, so it does not count.
    """
    return str(key).startswith("x-") and not str(key).startswith("x-sandbox")


def _refused_keys(table: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in table.items():
        path = f"{prefix}{key}"
        if _is_foreign_extension(key):
            continue
        if isinstance(value, dict) and any(
            known.startswith(f"{path}.") for known in [*SUPPORTED_KEYS, *ADVICE]
        ):
            yield from _refused_keys(value, f"{path}.")
        elif "." in str(key) or not _is_accepted(path, value):
            yield path


def _is_accepted(path: str, value: object) -> bool:
    if path in ACCEPTED_VALUES:
        return str(value).lower() == ACCEPTED_VALUES[path]
    if path == "volumes":
        return "docker.sock" not in str(value)
    return path in SUPPORTED_KEYS | IGNORED_KEYS
