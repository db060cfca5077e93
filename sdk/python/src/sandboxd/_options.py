"""The keyword arguments of the public methods. `_requests` converts them to protobuf messages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypedDict

from sandboxd import v1
from sandboxd._arguments import LocalPath, Port, RunPath, Seconds, Size
from sandboxd._execution import CodeResult

Command = RunPath | Sequence[RunPath]
"""A script for `/bin/sh -c` as a str, a list of a program and its arguments, or the `Path` of a program."""


@dataclass(frozen=True)
class Mount:
    """A folder or a file of the daemon's host that appears in a Run.

    `source` is a path on the host, which may be relative to this process's working directory. `target` is the
    path in the Run, and defaults to `source`. The git directories in a writable mount stay read-only, unless
    `allow_commits` is set too.
    """

    source: LocalPath
    target: RunPath = ""
    writable: bool = False
    allow_commits: bool = False


@dataclass(frozen=True)
class Tmpfs:
    """A folder of a Run that is kept in memory. Its files count against the Run's memory cap.

    `size` defaults to that cap, and `mode` to 0o1777.
    """

    target: RunPath
    size: Size | None = None
    mode: int | None = None


@dataclass(frozen=True)
class Volume:
    """A disk that several of your jails can share.

    It is made when the first Run names it, with a copy of what that Run's image has at `target`, and is
    deleted when the last such Run ends. `size` defaults to the Run's disk cap, and must be the same for all.
    """

    name: str
    target: RunPath
    read_only: bool = False
    size: Size | None = None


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
    """How long a request waits while the daemon is unreachable or hung. The default is 60 s."""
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

    name: str | None
    """A name for the Run, which `Client.get_run` accepts. No two of your live Runs can have the same name."""
    profile: str | None
    backend: Literal["jail", "microvm"] | None
    image: str | None
    snapshot: str | None
    """The name of a snapshot. The Run is created as a copy of it."""
    cpus: float | str | None
    memory: Size | None
    disk: Size | None
    pids: int | str | None
    """The cap on processes and threads."""
    ttl: Seconds | None
    """How long the Run lives, unless it is extended."""
    allow: Sequence[str]
    """The hosts that the Run may connect to, such as "example.com" or "*.example.com:8443"."""
    host_ports: Sequence[Port]
    """The ports of the daemon's host that the Run may connect to."""
    omit_profile_egress: bool
    """Whether the Run gets only `allow` and `host_ports`, and none of its profile's."""
    mounts: Sequence[Mount | LocalPath]
    """Each is a `Mount`, a text "SRC[:DST][:ro|rw|rw,commit]", or a `Path` to mount read-only."""
    secrets: Sequence[str | Secret]
    """Your own secrets, or the names of secrets that the operator has configured."""
    labels: Mapping[str, str] | None
    env: Mapping[str, RunPath] | None
    user: str | None
    fallback_user: str | None
    """The user to run as if neither `user`, the profile nor the image names one."""
    workdir: RunPath | None
    networks: str | Sequence[str] | Mapping[str, Sequence[str]] | None
    """The private networks to join: a name, a list of names, or a dict from each name to a list of aliases.

    The members of a network reach each other by their names and aliases. Joining gives no egress.
    """
    hostname: str | None
    """The Run's hostname. The default is its id."""
    extra_hosts: Mapping[str, str] | None
    """IP addresses to add to the Run's /etc/hosts, by host name. They grant no egress."""
    tmpfs: Sequence[Tmpfs | RunPath]
    """The folders to keep in memory. Each is a `Tmpfs` or a path."""
    volumes: Sequence[Volume]
    ulimits: Mapping[str, int | tuple[int, int]] | None
    """Limits for each process, such as {"nofile": 1024}. A pair is (soft, hard), and -1 is no limit."""
    pause_at_deadline: bool
    """Whether the Run is paused at its deadline, with the deadline stopped, instead of being destroyed."""
    key: str | None
    """An idempotency key of your own. It lasts for as long as the operator retains keys."""


class BuildOptions(TypedDict, total=False):
    """The keyword arguments of `Client.build_image`. Those from `profile` on apply to each RUN step."""

    dockerfile: LocalPath | None
    """The path of the Dockerfile. The default is Dockerfile or Containerfile in the context."""
    dockerfile_text: str | bytes | None
    """The content of the Dockerfile, instead of its path."""
    build_args: Mapping[str, RunPath] | None
    target: str | None
    """The stage to build. The default is the last stage."""
    no_cache: bool
    progress: Callable[[v1.BuildImageResponse], object] | None
    """A function that is called with each message that has a `step`, some `output` or a `warning`.

    It runs on the client's event loop, so it must not block, but it may be async. An exception from it
    cancels the build.
    """
    profile: str | None
    backend: Literal["jail", "microvm"] | None
    cpus: float | str | None
    memory: Size | None
    disk: Size | None
    pids: int | str | None
    timeout: Seconds | None
    allow: Sequence[str]
    """The hosts that a step may connect to, and from which ADD may download."""
    host_ports: Sequence[Port]
    secrets: Sequence[str | Secret]


class CodeOptions(TypedDict, total=False):
    """The keyword arguments of `Run.run_code`.

    The callbacks get everything as it arrives, whatever `max_output` is. They run on the client's event loop,
    so they must not block, but they may be async. An exception from one interrupts the code.
    """

    context: v1.CodeContext | str | None
    """The context to run in, or its id. The default is the Run's default context for `language`."""
    language: str | None
    """The default is Python. Any other language needs its kernel in the image."""
    env: Mapping[str, RunPath] | None
    """Environment variables that are set while this code runs."""
    timeout: Seconds | None
    """The default is the profile's timeout. With `math.inf`, only the Run's deadline limits the code."""
    max_output: Size | None
    """How much the execution keeps of each of stdout, stderr and the results. The default is 10 MiB."""
    on_stdout: Callable[[str], object] | None
    on_stderr: Callable[[str], object] | None
    on_result: Callable[[CodeResult], object] | None


class CallOptions(TypedDict, total=False):
    """The keyword arguments of `Run.exec`, `Run.stream` and `Run.start`.

    An omitted setting takes its value from the Run or its profile.
    """

    timeout: Seconds | None
    """With `math.inf`, only the Run's deadline limits the command."""
    kill_grace: Seconds | None
    """The time between SIGTERM and SIGKILL after a timeout or a cancel. The default is 1 s."""
    env: Mapping[str, RunPath] | None
    user: str | None
    workdir: RunPath | None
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
    labels: Mapping[str, str] | None
    """Labels that the call's record keeps."""
    key: str | None
    """An idempotency key of your own. A repeat with the same key gets the first result. See `stable_key`."""
