"""Describes a compose service in sandboxd's terms, and the settings that a task can add for its Runs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast

from pydantic import BaseModel, Field

from sandboxd import BuildOptions, RunOptions, Volume, v1

# If this variable is true, builds and services get the network that they would have with Docker.
OPEN_NETWORK_VARIABLE = "SANDBOXD_OPEN_NETWORK"


class SandboxdConfig(BaseModel, frozen=True, extra="forbid"):
    """The settings of each sample's Run. The fields have the same meaning as in `sandboxd.RunOptions`.

    A compose service accepts the same fields under `x-sandboxd`.
    """

    profile: str | None = None
    backend: Literal["jail", "microvm"] | None = None
    image: str | None = None
    snapshot: str | None = None
    cpus: float | None = None
    memory: int | str | None = None
    disk: int | str | None = None
    pids: int | None = None
    ttl: float | str | None = Field(default=None, union_mode="left_to_right")
    """How long a Run stays alive after its eval has been killed, in seconds or as text such as "10m"."""
    allow: tuple[str, ...] = ()
    host_ports: tuple[int, ...] = ()
    secrets: tuple[str, ...] = ()
    """The names of secrets that the operator has configured.

    Values cannot be given here, because Inspect writes this config to its log.
    """
    user: str | None = None
    workdir: str | None = None

    def to_options(self) -> RunOptions:
        """Returns the fields that differ from their defaults, as options for `create_run`."""
        return cast(RunOptions, self.model_dump(exclude_defaults=True))


@dataclass
class Build:
    """How to build a service's image."""

    context: Path
    options: BuildOptions


@dataclass
class Healthcheck:
    """A command that succeeds once the service is ready. The times are in seconds."""

    argv: list[str]
    interval: float = 30
    timeout: float = 30
    retries: int = 3
    start_period: float = 0


@dataclass
class Restart:
    """When a service's command is started again after it has ended."""

    after_success: bool = False
    max_times: float = 0


@dataclass
class Service:
    """How to create and set up a service's Run."""

    name: str
    options: RunOptions
    """The options that are the same for every sample, so they have no networks and no volumes."""
    build: Build | None = None
    platform: str | None = None
    pull_policy: Literal["missing", "always", "never"] = "missing"
    entrypoint: list[str] | None = None
    command: list[str] | None = None
    healthcheck: dict[str, Any] = field(default_factory=dict)
    """The fields of `Healthcheck` that the service sets. An empty `argv` disables the check."""
    restart: Restart = field(default_factory=Restart)
    depends_on: dict[str, str] = field(default_factory=dict)
    """The condition that each of these services must meet before this one starts."""
    networks: dict[str, list[str]] = field(default_factory=dict)
    """The service's host names on each network. The networks have the names that the file gives them."""
    volumes: list[Volume] = field(default_factory=list)
    nocopy_volumes: list[str] = field(default_factory=list)
    """The volumes that must not get the files of this service's image."""
    shm_size: int = 0
    ports: list[tuple[int, int]] = field(default_factory=list)
    """Each published TCP port, with its local port. The local port 0 stands for any free one."""
    has_terminal: bool = False
    keeps_stdin_open: bool = False
    is_default: bool = False
    """Whether the service has `x-default`."""
    is_offline: bool = False
    """Whether the Run has no egress at all, even if its profile has rules. It keeps its private networks."""
    has_exact_egress: bool = False
    """Whether the Run has only the egress in `options`, without that of its profile."""
    declares_networks: bool = False
    """Whether the service has `networks` or `network_mode`."""
    needs_ptrace: bool = False
    is_plain_run: bool = False
    """Whether `options` is all there is. The Run then has its profile's caps, and starts no command."""
    warnings: list[str] = field(default_factory=list)
    """The ways in which the Run is known to differ from what the service asks for."""

    def argv(self, image: v1.Image) -> list[str]:
        """Returns the command that Docker would start. A service's entrypoint drops the image's `cmd`."""
        if self.entrypoint is not None:
            return self.entrypoint + (self.command or [])
        return [*image.entrypoint, *(image.cmd if self.command is None else self.command)]

    def effective_healthcheck(self, image: v1.Image) -> Healthcheck | None:
        """Returns the service's healthcheck, whose missing settings come from the image."""
        own = image.healthcheck
        settings: dict[str, Any] = {
            "argv": own.test and to_health_argv(list(own.test)),
            "interval": own.interval.ToTimedelta().total_seconds(),
            "timeout": own.timeout.ToTimedelta().total_seconds(),
            "retries": own.retries,
            "start_period": own.start_period.ToTimedelta().total_seconds(),
        }
        settings = {name: value for name, value in settings.items() if value} | self.healthcheck
        return Healthcheck(**settings) if settings.get("argv") else None


def to_health_argv(test: object) -> list[str]:
    """Converts a healthcheck's `test` to a command, which is empty for NONE."""
    match test:
        case ["NONE"]:
            return []
        case str(script) | ["CMD-SHELL", str(script)]:
            return ["/bin/sh", "-c", script]
        case ["CMD", *argv] if argv and all(isinstance(word, str) for word in argv):
            return list(map(str, argv))
    raise ValueError("`healthcheck.test` must be a text, or a list that starts with CMD or CMD-SHELL")
