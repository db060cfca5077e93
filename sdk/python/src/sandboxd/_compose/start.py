"""Creates a Run and starts a service in it, as `docker compose up --wait` would."""

import asyncio
import itertools
import math
import time
from logging import getLogger

from sandboxd import AsyncClient, AsyncRun, RunOptions, errors, v1
from sandboxd._compose.service import Healthcheck, Service

log = getLogger(__name__)

# How long a Run waits for capacity before a warning is logged.
WARN_AFTER_SECONDS = 60
# The pause between health checks grows by this much each time, up to the service's interval.
POLL_STEP_SECONDS = 0.1


async def create_run(client: AsyncClient, options: RunOptions) -> AsyncRun:
    """Creates a Run, and waits for as long as there is no capacity for it."""
    try:
        return await client.create_run(wait=WARN_AFTER_SECONDS, **options)
    except errors.Error as error:
        if error.retry_after is None:
            raise
        log.warning("A sandbox waits for room, which an eval that keeps its sandboxes never frees: %s", error)
    return await client.create_run(wait=math.inf, **options)


async def get_image(run: AsyncRun) -> v1.Image:
    """Returns the Run's image. It is empty for `host` and for installed images, which have no config."""
    return await run.get_image() if run.info.image_digest else v1.Image()


async def start(run: AsyncRun, service: Service) -> None:
    """Takes the Run offline if the service is, starts its command, and waits until it is healthy."""
    if service.is_offline and (run.info.egress.allow or run.info.egress.host_ports):
        await run.revoke_all()
    if argv := service.argv(await get_image(run)):
        terminal = (24, 80) if service.has_terminal else None
        call = await run.start(argv, terminal=terminal, open_stdin=service.keeps_stdin_open)
        if call.info.result.ending == v1.ENDING_FAILED_TO_START:
            raise ValueError(f"the command of the service {service.name}: {call.info.result.message}")
    if service.healthcheck:
        await _wait_until_healthy(run, service.name, service.healthcheck)


async def _wait_until_healthy(run: AsyncRun, name: str, check: Healthcheck) -> None:
    """Gives the service as much time as Docker would, but checks more often, so that it is ready sooner."""
    deadline = time.monotonic() + check.start_period + check.retries * check.interval
    for failures in itertools.count(1):
        is_last = time.monotonic() >= deadline and failures >= check.retries
        try:
            result = await run.exec(check.argv, timeout=check.timeout)
        except errors.Error as error:
            if error.reason != "RATE_LIMITED" or error.retry_after is None:
                raise
            await asyncio.sleep(error.retry_after)
            continue
        if result.ok:
            return
        if is_last:
            output = (result.stdout + result.stderr)[-500:]
            raise ValueError(
                f"the service {name} is unhealthy: its healthcheck has failed {failures} times, last with "
                f"status {result.status} and the output {output!r}"
            )
        await asyncio.sleep(min(check.interval, failures * POLL_STEP_SECONDS))
