"""Starts a service in its new Run, as `docker compose up --wait` would."""

import asyncio
import itertools
import time

from sandboxd import AsyncRun, v1
from sandboxd._compose.service import Healthcheck, Service

MAX_POLL_SECONDS = 0.25


async def start(run: AsyncRun, service: Service) -> None:
    """Takes the Run offline if the service is, starts its command, and waits until it is healthy."""
    if service.is_offline and (run.info.egress.allow or run.info.egress.host_ports):
        await run.revoke_all()
    if argv := service.argv(await run.get_image() if run.info.image_digest else v1.Image()):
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
        result = await run.exec(check.argv, timeout=check.timeout)
        if result.ok:
            return
        if is_last:
            output = (result.stdout + result.stderr)[-500:]
            raise ValueError(f"the service {name} is unhealthy: {result.message} Its check said {output!r}")
        await asyncio.sleep(min(check.interval, MAX_POLL_SECONDS))
