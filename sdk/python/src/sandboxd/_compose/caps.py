"""Chooses the caps for which a service has no limit.

Docker would apply no limit at all. A profile's defaults suit a short script, and could lower an eval's score.
"""

import asyncio
import os
from collections.abc import Callable
from typing import cast

from sandboxd import AsyncClient, RunOptions, errors, v1

GIB = 1 << 30
# Each option, with its field in `v1.Caps` and the value that a service gets where the profile allows it.
GENEROUS = {
    "cpus": ("cpus", os.cpu_count() or 1),
    "memory": ("memory_bytes", 8 * GIB),
    "disk": ("disk_bytes", 8 * GIB),
    "pids": ("pids", 4096),
}
DIVISORS = (1, 2, 4, 8, 16)


class GenerousCaps:
    """Chooses caps once for each profile and set of limits, so that all of a task's samples get the same."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show = show
        self._chosen: dict[tuple[object, ...], RunOptions] = {}

    async def add_to(self, client: AsyncClient, options: RunOptions) -> RunOptions:
        """Adds each cap that `options` lacks. None is below the profile's default, or above its maximum."""
        key = tuple(options.get(name) for name in ["profile", "backend", *GENEROUS])
        if key not in self._chosen:
            self._chosen.setdefault(key, await self._choose(client, options))
        return options | self._chosen[key]

    def clear(self) -> None:
        self._chosen.clear()

    async def _choose(self, client: AsyncClient, options: RunOptions) -> RunOptions:
        name = options.get("profile") or "default"
        profile = next((profile for profile in await client.list_profiles() if profile.name == name), None)
        if profile is None:
            raise errors.NotFound(f"there is no profile {name!r} that you may use")
        for divisor in DIVISORS:
            caps = _missing_caps(options, profile, divisor)
            if await _fits(client, options | caps):
                break
        if divisor > 1:
            self._show(f"There is no room for larger caps, so a service without limits gets {caps}.")
        return caps


def _missing_caps(options: RunOptions, profile: v1.Profile, divisor: int) -> RunOptions:
    caps = {}
    for option, (field, value) in GENEROUS.items():
        if options.get(option) is None:
            # Only memory and disk space are reserved for a Run, so only they can be too large to fit.
            wanted = min(value, getattr(profile.max.caps, field)) // (divisor if "bytes" in field else 1)
            caps[option] = max(wanted, getattr(profile.defaults.caps, field))
    return cast(RunOptions, caps)


async def _fits(client: AsyncClient, options: RunOptions) -> bool:
    while True:
        try:
            await client.dry_run(**options)
            return True
        except errors.Error as error:
            if error.reason in ("HOST_FULL", "QUOTA_EXCEEDED") or error.field.startswith("caps."):
                return False
            if error.retry_after is None:
                raise
            await asyncio.sleep(error.retry_after)
