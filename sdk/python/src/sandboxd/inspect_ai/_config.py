"""What a task may say about its Runs, and what is made of that."""

from dataclasses import dataclass
from typing import Literal, cast

from pydantic import BaseModel

from sandboxd import RunOptions, v1


class SandboxdConfig(BaseModel, frozen=True, extra="forbid"):
    """As the options of `create_run`. It is also what a compose service takes under `x-sandboxd`."""

    profile: str | None = None
    backend: Literal["jail", "microvm"] | None = None
    image: str | None = None
    snapshot: str | None = None
    cpus: float | None = None
    memory: int | str | None = None
    disk: int | str | None = None
    pids: int | None = None
    ttl: float | None = None
    """Seconds for which a Run outlives an eval that was killed."""
    allow: tuple[str, ...] = ()
    host_ports: tuple[int, ...] = ()
    secrets: tuple[str, ...] = ()
    """The names of the operator's. A value has no place here, because Inspect logs this."""
    user: str | None = None
    workdir: str | None = None

    def to_options(self) -> RunOptions:
        return cast(RunOptions, self.model_dump(exclude_defaults=True))


@dataclass
class Plan:
    """How to make one sample's Run."""

    options: RunOptions
    service: str = "default"
    entrypoint: list[str] | None = None
    command: list[str] | None = None
    is_service: bool = False
    """It comes from a compose file, so its command is started and left running."""
    has_terminal: bool = False
    keeps_stdin_open: bool = False
    is_offline: bool = False
    """Not even the profile's rules apply."""
    must_not_pull: bool = False

    def argv(self, image: v1.Image) -> list[str]:
        """What Docker would start. An entrypoint of the service's own also voids the image's command."""
        if self.entrypoint is not None:
            return self.entrypoint + (self.command or [])
        return [*image.entrypoint, *(image.cmd if self.command is None else self.command)]
