"""Describes a compose service in sandboxd's terms, and the settings that a task can add for its Runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from pydantic import BaseModel, Field

from sandboxd import BuildOptions, RunOptions, v1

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
    interval: float
    timeout: float
    retries: int
    start_period: float


@dataclass
class Service:
    """How to create and set up a service's Run."""

    name: str
    options: RunOptions
    build: Build | None = None
    platform: str | None = None
    entrypoint: list[str] | None = None
    command: list[str] | None = None
    healthcheck: Healthcheck | None = None
    has_terminal: bool = False
    keeps_stdin_open: bool = False
    is_offline: bool = False
    """Whether the Run has no network access at all, even if its profile has egress rules."""
    must_not_pull: bool = False

    def argv(self, image: v1.Image) -> list[str]:
        """Returns the command that Docker would start. A service's entrypoint drops the image's `cmd`."""
        if self.entrypoint is not None:
            return self.entrypoint + (self.command or [])
        return [*image.entrypoint, *(image.cmd if self.command is None else self.command)]
