"""The keyword arguments of the public methods, and their conversion to protobuf messages."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal, TypedDict

from google.protobuf.duration_pb2 import Duration

from sandboxd import v1

Seconds = float | timedelta
"""A duration, as a number of seconds or as a `timedelta`."""
Size = int | str
"""A size, as a number of bytes or as text such as "256M". Units are powers of 1024."""
LocalPath = str | os.PathLike[str]
Command = str | Sequence[str]
"""A script for `/bin/sh -c`, or a list of a program and its arguments."""

BACKENDS = {"jail": v1.BACKEND_JAIL, "microvm": v1.BACKEND_MICROVM}


@dataclass(frozen=True)
class Mount:
    """A folder or a file of the daemon's host that appears in a Run.

    `source` is an absolute path on the host. `target` is the path in the Run, and defaults to `source`. The
    git directories in a writable mount stay read-only, unless `allow_commits` is set too.
    """

    source: LocalPath
    target: str = ""
    writable: bool = False
    allow_commits: bool = False


@dataclass(frozen=True)
class Secret:
    """A credential that a Run can use without seeing it.

    The Run gets a placeholder in the environment variable `name`. The daemon replaces the placeholder with
    `value` in HTTP requests to `hosts`. `methods` and `paths` restrict those requests further.
    """

    name: str
    value: str = field(repr=False)
    hosts: Sequence[str]
    methods: Sequence[str] = ()
    paths: Sequence[str] = ()
    headers: Sequence[str] = ()
    """Additional headers that may carry the secret, such as "X-Service-Key" or "Cookie: session={}"."""


class ClientOptions(TypedDict, total=False):
    """The keyword arguments of `Client`.

    All except `patience` apply only to an https:// address, and default to an environment variable of the
    same name: `ca_file` to SANDBOXD_CA_FILE, and so on.
    """

    patience: Seconds
    """How long a request is retried while the daemon is unreachable. The default is 60 s."""
    ca_file: LocalPath
    """The certificate authorities that are trusted to sign the daemon's certificate."""
    cert_file: LocalPath
    """The client certificate. It requires `key_file`."""
    key_file: LocalPath
    """The private key of the client certificate."""
    token: str
    """The bearer token."""
    token_file: LocalPath
    """A file that holds the bearer token. It is read for every request, so the token can be renewed."""


class RunOptions(TypedDict, total=False):
    """The keyword arguments of `Client.create_run`. An omitted setting takes its value from the profile."""

    profile: str | None
    backend: Literal["jail", "microvm"] | None
    image: str | None
    snapshot: str | None
    """The name of a snapshot. The Run is created as a copy of it."""
    cpus: float | None
    memory: Size | None
    disk: Size | None
    pids: int | None
    """The cap on processes and threads."""
    ttl: Seconds | None
    """How long the Run lives, unless it is extended."""
    allow: Sequence[str]
    """The hosts that the Run may connect to, such as "example.com" or "*.example.com:8443"."""
    host_ports: Sequence[int]
    """The ports of the daemon's host that the Run may connect to."""
    mounts: Sequence[Mount]
    secrets: Sequence[str | Secret]
    """Your own secrets, or the names of secrets that the operator has configured."""
    labels: Mapping[str, str] | None
    env: Mapping[str, str] | None
    user: str | None
    fallback_user: str | None
    """The user to run as if neither `user`, the profile nor the image names one."""
    workdir: str | None
    key: str | None
    """An idempotency key of your own. It lasts for as long as the operator retains keys."""


class CallOptions(TypedDict, total=False):
    """The keyword arguments of `Run.exec`, `Run.stream` and `Run.start`.

    An omitted setting takes its value from the Run or its profile.
    """

    timeout: Seconds | None
    kill_grace: Seconds | None
    """The time between SIGTERM and SIGKILL after a timeout or a cancel. The default is 1 s."""
    env: Mapping[str, str] | None
    user: str | None
    workdir: str | None
    session: str | None
    """A session name.

    The command starts with the directory and the exported variables that the last script in this session
    left.
    """
    stdin: bytes | str | None
    open_stdin: bool
    """Whether stdin stays open for `Call.write`."""
    merge_stderr: bool
    """Whether stderr goes to stdout, in the order in which both were written."""
    terminal: tuple[int, int] | None
    """The rows and columns of a pseudo-terminal to run the command on. All output is then stdout."""
    kill_background: bool
    """Whether the command's background processes are killed when its first process exits."""
    kept_output: Size | None
    """How much of each stream the Run keeps for later readers."""
    key: str | None
    """An idempotency key of your own. A repeat with the same key gets the first result. See `stable_key`."""


def reject_unknown_options(options: Mapping[str, object], known: Iterable[str]) -> None:
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"there is no option {', '.join(unknown)}; use any of: {', '.join(known)}")


def to_seconds(value: Seconds) -> float:
    return value.total_seconds() if isinstance(value, timedelta) else float(value)


def to_duration(value: Seconds | None) -> Duration | None:
    if value is None:
        return None
    duration = Duration()
    duration.FromNanoseconds(round(to_seconds(value) * 1e9))
    return duration


def to_size(value: Size) -> int:
    if isinstance(value, int):
        return value
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([KMGT])I?)?B?\s*", value.upper())
    if not match:
        raise ValueError(f"{value!r} is not a size; write one such as 512MiB or 2G")
    return int(float(match[1]) * (1 << 10 * " KMGT".index(match[2] or " ")))


def optional_size(value: Size | None) -> int | None:
    return None if value is None else to_size(value)


def to_bytes(data: bytes | str) -> bytes:
    return data.encode() if isinstance(data, str) else data


def require_list(name: str, values: Sequence[str]) -> Sequence[str]:
    """Rejects a single string. Read as a list of characters, "*.example.com" would include the rule "*"."""
    if isinstance(values, str):
        raise TypeError(f"{name} takes a list; write [{values!r}]")
    return values


def to_secret(secret: str | Secret) -> v1.Secret:
    if isinstance(secret, str):
        return v1.Secret(name=secret)
    hosts, methods = require_list("hosts", secret.hosts), require_list("methods", secret.methods)
    paths, headers = require_list("paths", secret.paths), require_list("headers", secret.headers)
    return v1.Secret(
        name=secret.name, value=secret.value, hosts=hosts, methods=methods, paths=paths, headers=headers
    )


def to_run_request(options: RunOptions) -> v1.CreateRunRequest:
    reject_unknown_options(options, RunOptions.__annotations__)
    backend, secrets = options.get("backend"), options.get("secrets", ())
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"there is no backend {backend!r}; use jail or microvm")
    if isinstance(secrets, str):
        require_list("secrets", secrets)
    return v1.CreateRunRequest(
        profile=options.get("profile") or "",
        backend=BACKENDS[backend] if backend else v1.BACKEND_UNSPECIFIED,
        image=options.get("image") or "",
        snapshot=options.get("snapshot") or "",
        caps=v1.Caps(
            cpus=options.get("cpus"),
            memory_bytes=optional_size(options.get("memory")),
            disk_bytes=optional_size(options.get("disk")),
            pids=options.get("pids"),
        ),
        ttl=to_duration(options.get("ttl")),
        mounts=[
            v1.Mount(
                source=os.fspath(mount.source),
                target=mount.target,
                writable=mount.writable,
                allow_commits=mount.allow_commits,
            )
            for mount in options.get("mounts", ())
        ],
        labels=options.get("labels"),
        defaults=v1.CallDefaults(
            env=options.get("env"), user=options.get("user") or "", workdir=options.get("workdir") or ""
        ),
        fallback_user=options.get("fallback_user") or "",
        egress=v1.Egress(
            allow=require_list("allow", options.get("allow", ())), host_ports=options.get("host_ports")
        ),
        secrets=map(to_secret, secrets),
    )


def to_command(command: Command, options: CallOptions) -> v1.Command:
    """Builds the `Command` message. Stdin is left out, because it may not fit in one message."""
    reject_unknown_options(options, CallOptions.__annotations__)
    terminal = options.get("terminal")
    return v1.Command(
        argv=["/bin/sh", "-c", command] if isinstance(command, str) else command,
        env=options.get("env"),
        user=options.get("user") or "",
        workdir=options.get("workdir") or "",
        session=options.get("session") or "",
        timeout=to_duration(options.get("timeout")),
        kill_grace=to_duration(options.get("kill_grace")),
        open_stdin=options.get("open_stdin", False),
        merge_stderr=options.get("merge_stderr", False),
        terminal=v1.TerminalSize(rows=terminal[0], columns=terminal[1]) if terminal else None,
        kill_background=options.get("kill_background", False),
        kept_output_bytes=optional_size(options.get("kept_output")),
    )
