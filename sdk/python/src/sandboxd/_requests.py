"""Converts the options in `_options` to protobuf messages. `_arguments` checks the single values."""

import math
import os
from collections.abc import Iterable, Mapping

from google.protobuf.duration_pb2 import Duration

from sandboxd import v1
from sandboxd._arguments import (
    optional,
    to_bytes,
    to_count,
    to_duration,
    to_flag,
    to_int32,
    to_integer,
    to_list,
    to_local_path,
    to_mapping,
    to_number,
    to_port,
    to_run_path,
    to_secret_text,
    to_size,
    to_text,
    wrong_type,
)
from sandboxd._options import BuildOptions, CallOptions, CodeOptions, Mount, RunOptions, Secret, Tmpfs, Volume

BACKENDS = {"jail": v1.BACKEND_JAIL, "microvm": v1.BACKEND_MICROVM}
MOUNT_MODES = ("ro", "rw", "rw,commit")


def reject_unknown_options(options: Mapping[str, object], known: Iterable[str]) -> None:
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"there is no option {', '.join(unknown)}; use any of: {', '.join(known)}")


def to_run_request(options: RunOptions) -> v1.CreateRunRequest:
    """Builds the request. The key is only checked here, because `Connection.set_key` sets it."""
    reject_unknown_options(options, RunOptions.__annotations__)
    optional(to_text, "key", options.get("key"))
    return v1.CreateRunRequest(
        name=_text(options, "name"),
        profile=_text(options, "profile"),
        backend=_to_backend(options),
        image=_text(options, "image"),
        snapshot=_text(options, "snapshot"),
        caps=_to_caps(options),
        ttl=optional(to_duration, "ttl", options.get("ttl")),
        mounts=to_list(_to_mount, "mounts", options.get("mounts")),
        labels=to_mapping("labels", options.get("labels")),
        defaults=v1.CallDefaults(
            env=to_mapping("env", options.get("env")),
            user=_text(options, "user"),
            workdir=optional(to_run_path, "workdir", options.get("workdir")) or "",
        ),
        fallback_user=_text(options, "fallback_user"),
        egress=_to_egress(options),
        secrets=to_list(_to_secret, "secrets", options.get("secrets"), is_secret=True),
        omit_profile_egress=to_flag("omit_profile_egress", options.get("omit_profile_egress")),
        networks=_to_networks(options.get("networks")),
        hostname=_text(options, "hostname"),
        extra_hosts=to_mapping("extra_hosts", options.get("extra_hosts")),
        tmpfs=to_list(_to_tmpfs, "tmpfs", options.get("tmpfs")),
        volumes=to_list(_to_volume, "volumes", options.get("volumes")),
        ulimits=optional(_to_ulimits, "ulimits", options.get("ulimits")),
        pause_at_deadline=to_flag("pause_at_deadline", options.get("pause_at_deadline")),
    )


def to_build_start(name: object, options: BuildOptions) -> v1.BuildImageRequest.Start:
    """Builds the first message of a build, without the Dockerfile."""
    reject_unknown_options(options, BuildOptions.__annotations__)
    _check_callbacks(options, "progress")
    return v1.BuildImageRequest.Start(
        name=to_text("name", name),
        build_args=to_mapping("build_args", options.get("build_args")),
        target=_text(options, "target"),
        profile=_text(options, "profile"),
        backend=_to_backend(options),
        caps=_to_caps(options),
        egress=_to_egress(options),
        secrets=to_list(_to_secret, "secrets", options.get("secrets"), is_secret=True),
        step_timeout=optional(to_duration, "timeout", options.get("timeout")),
        no_cache=to_flag("no_cache", options.get("no_cache")),
    )


def to_command(command: object, options: CallOptions) -> v1.Command:
    """Builds the `Command` message.

    The key and stdin are only checked here. The key belongs to the request, and stdin may not fit in one
    message.
    """
    reject_unknown_options(options, CallOptions.__annotations__)
    optional(to_text, "key", options.get("key"))
    optional(to_bytes, "stdin", options.get("stdin"))
    return v1.Command(
        argv=_to_argv(command),
        env=to_mapping("env", options.get("env")),
        user=_text(options, "user"),
        workdir=optional(to_run_path, "workdir", options.get("workdir")) or "",
        session=_text(options, "session"),
        timeout=_to_timeout(options),
        kill_grace=optional(to_duration, "kill_grace", options.get("kill_grace")),
        open_stdin=to_flag("open_stdin", options.get("open_stdin")),
        merge_stderr=to_flag("merge_stderr", options.get("merge_stderr")),
        terminal=optional(_to_terminal_size, "terminal", options.get("terminal")),
        kill_background=to_flag("kill_background", options.get("kill_background")),
        kept_output_bytes=optional(to_size, "kept_output", options.get("kept_output")),
        labels=to_mapping("labels", options.get("labels")),
    )


def to_code_request(run_id: str, code: object, options: CodeOptions) -> v1.RunCodeRequest:
    reject_unknown_options(options, CodeOptions.__annotations__)
    _check_callbacks(options, "on_stdout", "on_stderr", "on_result")
    return v1.RunCodeRequest(
        run_id=run_id,
        code=to_text("code", code),
        context_id=optional(to_context_id, "context", options.get("context")) or "",
        language=_text(options, "language"),
        env=to_mapping("env", options.get("env")),
        timeout=_to_timeout(options),
        no_default_timeout=has_no_timeout(options),
    )


def to_context_id(name: str, context: object) -> str:
    if not isinstance(context, v1.CodeContext | str):
        raise wrong_type(name, "a context or its id", context)
    return to_text(name, context) if isinstance(context, str) else context.id


def has_no_timeout(options: Mapping[str, object]) -> bool:
    return options.get("timeout") == math.inf


def _to_timeout(options: Mapping[str, object]) -> Duration | None:
    return None if has_no_timeout(options) else optional(to_duration, "timeout", options.get("timeout"))


def _check_callbacks(options: Mapping[str, object], *names: str) -> None:
    for name in names:
        if (callback := options.get(name)) is not None and not callable(callback):
            raise wrong_type(name, "a function", callback)


def _text(options: Mapping[str, object], name: str) -> str:
    """Returns a text option, or an empty string if it was left out."""
    return optional(to_text, name, options.get(name)) or ""


def _to_backend(options: Mapping[str, object]) -> "v1.Backend.ValueType":
    backend = optional(to_text, "backend", options.get("backend"))
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"there is no backend {backend!r}; use jail or microvm")
    return BACKENDS[backend] if backend else v1.BACKEND_UNSPECIFIED


def _to_caps(options: Mapping[str, object]) -> v1.Caps:
    return v1.Caps(
        cpus=optional(to_number, "cpus", options.get("cpus")),
        memory_bytes=optional(to_size, "memory", options.get("memory")),
        disk_bytes=optional(to_size, "disk", options.get("disk")),
        pids=optional(to_count, "pids", options.get("pids")),
    )


def _to_egress(options: Mapping[str, object]) -> v1.Egress:
    return v1.Egress(
        allow=to_list(to_text, "allow", options.get("allow")),
        host_ports=to_list(to_port, "host_ports", options.get("host_ports")),
    )


def _to_networks(networks: object) -> list[v1.NetworkMembership]:
    if isinstance(networks, Mapping):
        return [
            v1.NetworkMembership(
                name=to_text("a key of networks", name),
                aliases=to_list(to_text, f"networks[{name!r}]", aliases),
            )
            for name, aliases in networks.items()
        ]
    names = to_list(to_text, "networks", [networks] if isinstance(networks, str) else networks)
    return [v1.NetworkMembership(name=name) for name in names]


def _to_tmpfs(name: str, tmpfs: object) -> v1.Tmpfs:
    if isinstance(tmpfs, str | os.PathLike):
        tmpfs = Tmpfs(tmpfs)
        if ":" in os.fspath(tmpfs.target):
            raise ValueError(f"{name}: a path cannot carry options; write Tmpfs(target, size=..., mode=...)")
    elif not isinstance(tmpfs, Tmpfs):
        raise wrong_type(name, "a Tmpfs or a path", tmpfs)
    return v1.Tmpfs(
        target=to_run_path(f"{name}.target", tmpfs.target),
        size_bytes=optional(to_size, f"{name}.size", tmpfs.size),
        mode=optional(to_int32, f"{name}.mode", tmpfs.mode),
    )


def _to_volume(name: str, volume: object) -> v1.Volume:
    if not isinstance(volume, Volume):
        raise wrong_type(name, "a Volume", volume)
    return v1.Volume(
        name=to_text(f"{name}.name", volume.name),
        target=to_run_path(f"{name}.target", volume.target),
        read_only=to_flag(f"{name}.read_only", volume.read_only),
        size_bytes=optional(to_size, f"{name}.size", volume.size),
    )


def _to_ulimits(name: str, ulimits: object) -> list[v1.Ulimit]:
    if not isinstance(ulimits, Mapping):
        raise wrong_type(name, "a dict", ulimits)
    messages = []
    for key, value in ulimits.items():
        pair = value if isinstance(value, tuple | list) and len(value) == 2 else (value, value)
        soft, hard = (
            to_integer(f"{name}[{key!r}]", limit, expected="an int, or a pair of a soft and a hard limit")
            for limit in pair
        )
        messages.append(v1.Ulimit(name=to_text(f"a key of {name}", key), soft=soft, hard=hard))
    return messages


def _to_argv(command: object) -> list[str]:
    if isinstance(command, str):
        return ["/bin/sh", "-c", to_text("command", command)]
    if isinstance(command, os.PathLike):
        return [to_run_path("command", command)]
    if isinstance(command, bytes) or not isinstance(command, Iterable):
        raise wrong_type("command", "a str or a list", command)
    return to_list(to_run_path, "command", command)


def _to_terminal_size(name: str, size: object) -> v1.TerminalSize:
    match size:
        case [rows, columns]:
            return v1.TerminalSize(rows=to_int32(f"{name}[0]", rows), columns=to_int32(f"{name}[1]", columns))
    raise wrong_type(name, "a pair of rows and columns, such as (24, 80)", size)


def _to_secret(name: str, secret: object) -> v1.Secret:
    if isinstance(secret, str):
        return v1.Secret(name=to_text(name, secret))
    if not isinstance(secret, Secret):
        raise wrong_type(name, "a Secret or the name of one", secret, is_secret=True)
    return v1.Secret(
        name=to_secret_text(f"{name}.name", secret.name),
        value=to_secret_text(f"{name}.value", secret.value),
        hosts=to_list(to_text, f"{name}.hosts", secret.hosts),
        methods=to_list(to_text, f"{name}.methods", secret.methods),
        paths=to_list(to_text, f"{name}.paths", secret.paths),
        headers=to_list(to_secret_text, f"{name}.headers", secret.headers, is_secret=True),
    )


def _to_mount(name: str, mount: object) -> v1.Mount:
    if isinstance(mount, str):
        mount = _parse_mount(name, mount)
    elif isinstance(mount, os.PathLike):
        mount = Mount(mount)
    elif not isinstance(mount, Mount):
        raise wrong_type(name, 'a Mount, a Path or a text such as "SRC:DST:ro"', mount)
    source = to_local_path(f"{name}.source", mount.source)
    if not source:
        raise ValueError(f"{name}: the source is empty; write . for the working directory")
    # The daemon does not know this process's working directory. Symlinks are left for the daemon to judge.
    if not source.startswith("/") or ".." in source.split("/"):
        source = os.path.abspath(source)
    return v1.Mount(
        source=to_text(f"{name}.source", source),
        target=optional(to_run_path, f"{name}.target", mount.target) or "",
        writable=to_flag(f"{name}.writable", mount.writable),
        allow_commits=to_flag(f"{name}.allow_commits", mount.allow_commits),
    )


def _parse_mount(name: str, text: str) -> Mount:
    """Parses a value of `--mount`. A leading `~` is expanded, as a shell does for the command line."""
    source, *rest = text.split(":")
    mode = rest.pop() if rest and rest[-1] in MOUNT_MODES else "ro"
    if len(rest) > 1:
        raise ValueError(f"{name}: {text!r} is not a mount; write SRC[:DST][:ro|rw|rw,commit]")
    return Mount(os.path.expanduser(source), rest[0] if rest else "", mode != "ro", mode == "rw,commit")
