"""The settings that a task can give for its Runs, and the plan that `_compose` derives from them."""

from dataclasses import dataclass
from typing import Literal, cast

from pydantic import BaseModel, Field

from sandboxd import RunOptions, v1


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
class RunPlan:
    """How to create and set up one sample's Run."""

    options: RunOptions
    service: str = "default"
    entrypoint: list[str] | None = None
    command: list[str] | None = None
    is_service: bool = False
    """Whether the plan comes from a compose service, whose command is started and left running."""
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
