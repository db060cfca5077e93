"""Creates the Runs of one sample, and waits while the host or the caller's quota has no room for them."""

import asyncio
import math
import random
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from logging import getLogger

from sandboxd import AsyncClient, AsyncRun, RunOptions, Tmpfs, errors
from sandboxd._aio.tasks import run_shielded
from sandboxd._arguments import to_size
from sandboxd._compose.caps import GenerousCaps
from sandboxd._compose.networks import LOOPBACK
from sandboxd._compose.project import Project
from sandboxd._compose.values import ComposeError

log = getLogger(__name__)

# How long a Run waits for capacity before a warning is logged.
WARN_AFTER_SECONDS = 60
WAITING = "A sandbox waits for room, which an eval that keeps its sandboxes never frees: %s"
# The size of a volume that sets none. It is modest, because a volume takes all of its space on the host.
VOLUME_BYTES = 2 << 30
NO_ROOM = ("HOST_FULL", "QUOTA_EXCEEDED")


async def create_run(client: AsyncClient, options: RunOptions) -> AsyncRun:
    """Creates a Run, and waits for as long as there is no capacity for it."""
    try:
        return await client.create_run(wait=WARN_AFTER_SECONDS, **options)
    except errors.Error as error:
        if error.retry_after is None:
            raise
        log.warning(WAITING, error)
    return await client.create_run(wait=math.inf, **options)


async def create_runs(
    client: AsyncClient, project: Project, options: Mapping[str, RunOptions], caps: GenerousCaps, wait: bool
) -> dict[str, AsyncRun]:
    """Creates a Run for each service, or none, so that two samples never wait for each other's room.

    If the Runs do not fit although the caller has no others, the caps that the services left open shrink.
    Without `wait`, the result is empty if the room is taken.
    """
    warn_at, was_alone = time.monotonic() + WARN_AFTER_SECONDS, False
    while True:
        try:
            return await _create_all(client, _complete(project, await caps.add_to(client, options)))
        except errors.Error as error:
            if error.reason not in NO_ROOM:
                raise
            refusal = error
        is_alone = not await client.list_runs()
        # The last other Run may have ended just after the refusal, so one observation proves nothing.
        if refusal.retry_after is None or (was_alone and is_alone):
            if caps.halve(options):
                continue
            if refusal.retry_after is None or len(options) > 1:
                raise ComposeError(
                    f"there is no room for the services {', '.join(options)}; lower their limits, or raise "
                    f"the daemon's: {refusal}"
                )
        if not wait and (was_alone or not is_alone):
            return {}
        if time.monotonic() >= warn_at:
            log.warning(WAITING, refusal)
            warn_at = math.inf
        was_alone = is_alone
        await asyncio.sleep(refusal.retry_after * random.uniform(1, 1.5))


async def destroy_all(runs: Iterable[AsyncRun]) -> None:
    """Tries to destroy every Run, and then raises the first error."""
    for outcome in await asyncio.gather(*(run.destroy() for run in runs), return_exceptions=True):
        if outcome:
            raise outcome


def _complete(project: Project, options: dict[str, RunOptions]) -> dict[str, RunOptions]:
    """Adds what depends on the caps or on the sample, whose networks and volumes get names of their own."""
    # A fleet keeps the Runs on one node whose networks and volumes have the same name up to the first dot.
    group, sizes = f"c{secrets.token_hex(6)}", dict[str, int]()
    for name, service in project.services.items():
        for volume in service.volumes:
            size = to_size("size", volume.size or min(VOLUME_BYTES, to_size("disk", options[name]["disk"])))
            sizes[volume.name] = min(size, sizes.get(volume.name, size))
    for name, service in project.services.items():
        options[name]["volumes"] = [
            replace(volume, name=f"{group}.{volume.name}", size=sizes[volume.name])
            for volume in service.volumes
        ]
        memory = to_size("memory", options[name]["memory"])
        # A Run's own /dev/shm can hold half of its memory.
        if service.shm_size > memory // 2:
            shm = Tmpfs("/dev/shm", min(service.shm_size, memory))
            options[name]["tmpfs"] = [*options[name].get("tmpfs", ()), shm]
        if len(project.services) > 1:
            options[name]["networks"] = {f"{group}.{key}": names for key, names in service.networks.items()}
        else:
            # A service that is alone needs no network, but may reach itself by name.
            own = {host: LOOPBACK for names in service.networks.values() for host in names}
            options[name]["extra_hosts"] = {**own, **(options[name].get("extra_hosts") or {})}
    return options


async def _create_all(client: AsyncClient, options: dict[str, RunOptions]) -> dict[str, AsyncRun]:
    # The order matters, because a volume starts with the files of the first image that mounts it.
    runs: dict[str, AsyncRun] = {}
    try:
        for name in options:
            while name not in runs:
                try:
                    runs[name] = await client.create_run(**options[name])
                except errors.Error as error:
                    if error.reason not in ("RATE_LIMITED", "DRAINING") or error.retry_after is None:
                        error.add_note(f"This concerns the service {name}.")
                        raise
                    await asyncio.sleep(error.retry_after)
    except BaseException:
        await run_shielded(destroy_all(runs.values()), unwinding=True)
        raise
    return runs
