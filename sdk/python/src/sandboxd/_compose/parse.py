"""Converts the keys of a compose service to a `Service`, as the Compose specification defines them."""

import math
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

from sandboxd import BuildOptions, RunOptions
from sandboxd._arguments import to_seconds, to_size
from sandboxd._compose.keys import asks_for_ptrace
from sandboxd._compose.mounts import parse_mounts, parse_nocopy_volumes, parse_tmpfs, parse_volumes
from sandboxd._compose.networks import parse_extra_hosts, parse_networks, parse_ports
from sandboxd._compose.normalize import resolve
from sandboxd._compose.service import Build, Restart, SandboxdConfig, Service, to_health_argv
from sandboxd._compose.values import as_mapping, as_number, as_texts, get_bool, get_text

Number = TypeVar("Number", int, float)

EVERY_PUBLIC_HOST = "*:*"
MAX_OPEN_FILES = 65536


def parse_service(name: str, document: dict[str, Any], is_network_open: bool) -> Service:
    """Converts one service of a document whose keys have been checked. It leaves out `depends_on`."""
    keys, warnings = document["services"][name], list[str]()
    extension = SandboxdConfig.model_validate(as_mapping("x-sandboxd", keys.get("x-sandboxd")))
    if extension.image or extension.snapshot:
        raise ValueError("`x-sandboxd` takes no image and no snapshot beside the service's `image`")
    networks, is_offline = parse_networks(name, keys, document)
    if is_offline and (extension.allow or extension.host_ports) and "build" not in keys:
        cause = "having only internal networks" if networks else "`network_mode: none`"
        raise ValueError(f"{cause} contradicts the hosts in `x-sandboxd`; leave one out")
    allow = extension.allow + ((EVERY_PUBLIC_HOST,) if is_network_open else ())
    options: RunOptions = {
        "image": _parse_image(keys),
        "user": get_text(keys, "user"),
        "fallback_user": "0",
        "workdir": get_text(keys, "working_dir"),
        "env": _parse_environment(keys),
        "mounts": parse_mounts(keys, document),
        "tmpfs": parse_tmpfs(keys),
        "hostname": get_text(keys, "hostname"),
        "extra_hosts": parse_extra_hosts(keys, [] if is_offline or extension.host_ports else warnings),
        "ulimits": _parse_ulimits(as_mapping("ulimits", keys.get("ulimits")), warnings),
    }
    options |= _parse_caps(keys) | extension.to_options()
    options |= {"allow": (), "host_ports": ()} if is_offline else {"allow": allow}
    # As in Docker, a service's networks do not apply to its build.
    grants: BuildOptions = {
        "profile": extension.profile,
        "backend": extension.backend,
        "allow": allow,
        "host_ports": extension.host_ports,
        "secrets": extension.secrets,
    }
    if asks_for_ptrace(keys):
        warnings.append("it keeps its system call filter, and can trace only processes of the same user")
    return Service(
        name,
        options,
        build=_parse_build(keys["build"], grants) if "build" in keys else None,
        platform=get_text(keys, "platform"),
        pull_policy=_parse_pull_policy(keys),
        entrypoint=_split_command(keys, "entrypoint"),
        command=_split_command(keys, "command"),
        healthcheck=_parse_healthcheck(keys.get("healthcheck") or {}),
        restart=_parse_restart(get_text(keys, "restart") or "no"),
        networks=networks,
        volumes=parse_volumes(name, keys, document),
        nocopy_volumes=parse_nocopy_volumes(keys),
        shm_size=to_size("shm_size", get_text(keys, "shm_size") or 0),
        ports=[] if is_offline else parse_ports(keys, warnings),
        has_terminal=get_bool(keys, "tty"),
        keeps_stdin_open=get_bool(keys, "stdin_open"),
        is_default=get_bool(keys, "x-default"),
        is_offline=is_offline,
        declares_networks=bool(keys.get("networks") or keys.get("network_mode")),
        needs_ptrace=asks_for_ptrace(keys),
        warnings=warnings,
    )


def _parse_image(keys: dict[str, Any]) -> str | None:
    image = get_text(keys, "image")
    if not (image or "build" in keys):
        raise ValueError("it needs an `image` or a `build`")
    # sandboxd treats a name with no tag or registry as a local image, which it never pulls.
    return image if not image or get_bool(keys, "x-local") or set(image) & set(":/@") else f"{image}:latest"


def _parse_pull_policy(keys: dict[str, Any]) -> Literal["missing", "always", "never"]:
    policy = get_text(keys, "pull_policy") or "missing"
    if policy == "never" or get_bool(keys, "x-local"):
        return "never"
    if policy in ("missing", "if_not_present", "build"):
        return "missing"
    if re.fullmatch(r"always|daily|weekly|every_\w+", policy):
        return "always"
    raise ValueError(f"`pull_policy` must be a policy such as missing, always or never, and is {policy!r}")


def _parse_caps(keys: dict[str, Any]) -> RunOptions:
    limits = ((keys.get("deploy") or {}).get("resources") or {}).get("limits") or {}

    def cap(key: str, limits_key: str, parse: Callable[[str], Number]) -> Number | None:
        """Returns a cap that may be set on the service or under `deploy`. Both 0 and -1 mean no limit."""
        texts = (get_text(keys, key), get_text(limits, limits_key))
        values = {as_number(key, text, parse) for text in texts if text and text != "-1"} - {0}
        if len(values) > 1:
            raise ValueError(f"`{key}` contradicts `deploy.resources.limits.{limits_key}`; leave one out")
        return next(iter(values), None)

    cpus = cap("cpus", "cpus", float)
    if cpuset := get_text(keys, "cpuset"):
        cpus = min(cpus or os.cpu_count() or 1, as_number("cpuset", cpuset, _count_cpus))
    return {
        "cpus": cpus,
        "memory": cap("mem_limit", "memory", lambda size: to_size("mem_limit", size)),
        "pids": cap("pids_limit", "pids", int),
    }


def _count_cpus(cpuset: str) -> int:
    parts = (part.partition("-") for part in cpuset.split(","))
    return sum(int(last or first) - int(first) + 1 for first, _, last in parts)


def _parse_ulimits(ulimits: dict[str, Any], warnings: list[str]) -> dict[str, tuple[int, int]]:
    def limit(name: str, value: object, kind: str) -> int:
        return as_number(f"ulimits.{name}", value.get(kind) if isinstance(value, dict) else value, int)

    limits = {name: (limit(name, each, "soft"), limit(name, each, "hard")) for name, each in ulimits.items()}
    if limits.pop("core", (0, 0)) != (0, 0):
        warnings.append("it writes no core dumps")
    if files := limits.get("nofile"):
        soft, hard = (MAX_OPEN_FILES if count == -1 else min(count, MAX_OPEN_FILES) for count in files)
        limits["nofile"] = (soft, hard)
        if files != (soft, hard):
            warnings.append(f"a process can have only {MAX_OPEN_FILES} open files")
    return limits


def _parse_environment(keys: dict[str, Any]) -> dict[str, str]:
    from_files = {name: value for file in keys.get("env_file", []) for name, value in file.read().items()}
    return _without_unset(from_files | keys.get("environment", {}))


def _without_unset(variables: dict[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if value is not None}


def _parse_build(keys: dict[str, Any], grants: BuildOptions) -> Build:
    context = Path(keys.get("context") or keys["x-folder"])
    if not context.is_dir():
        raise ValueError(f"`build` needs a local folder as its context, and {context} is not one")
    dockerfile = get_text(keys, "dockerfile")
    options: BuildOptions = {
        "dockerfile": resolve(context, dockerfile) if dockerfile else None,
        "dockerfile_text": get_text(keys, "dockerfile_inline"),
        "build_args": _without_unset(keys.get("args", {})),
        "target": get_text(keys, "target"),
        "no_cache": get_bool(keys, "no_cache"),
    }
    return Build(context, options | grants)


def _parse_healthcheck(keys: dict[str, Any]) -> dict[str, Any]:
    if get_bool(keys, "disable"):
        return {"argv": []}
    settings: dict[str, Any] = {
        key: to_seconds(f"healthcheck.{key}", get_text(keys, key) or 0)
        for key in ("interval", "timeout", "start_period")
    }
    settings["retries"] = as_number("healthcheck.retries", keys.get("retries") or "0", int)
    settings = {key: value for key, value in settings.items() if value}
    return settings | ({"argv": to_health_argv(keys["test"])} if keys.get("test") else {})


def _parse_restart(policy: str) -> Restart:
    if policy in ("no", "false"):
        return Restart()
    if policy in ("always", "unless-stopped"):
        return Restart(after_success=True, max_times=math.inf)
    if match := re.fullmatch(r"on-failure(?::([0-9]+))?", policy):
        return Restart(max_times=int(match[1] or 0) or math.inf)
    raise ValueError(f"`restart` must be no, always, on-failure or unless-stopped, and is {policy!r}")


def _split_command(keys: dict[str, Any], key: str) -> list[str] | None:
    command = keys.get(key)
    if not isinstance(command, str):
        return None if command is None else as_texts(key, command)
    try:
        return shlex.split(command)
    except ValueError:
        raise ValueError(f"`{key}` has an unclosed quote, or ends with a backslash") from None
