"""Chooses the caps for which a service has no limit.

Docker would apply no limit at all. A profile's defaults suit a short script, and could lower an eval's score.
"""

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
        caps = generous = _missing_caps(options, profile)
        while too_large := await _caps_to_halve(client, options | cast(RunOptions, caps)):
            smaller = {
                option: max(value // 2, _cap(profile.defaults, option)) if option in too_large else value
                for option, value in caps.items()
            }
            if smaller == caps:
                # Smaller caps do not help. Creating the Run will wait for room, or say what is wrong.
                # Waiting never adds CPUs, so that cap stays reduced.
                return cast(RunOptions, generous | ({"cpus": caps["cpus"]} if "cpus" in caps else {}))
            caps = smaller
        if caps != generous:
            self._show(f"There is no room for larger caps, so a service without limits gets {caps}.")
        return cast(RunOptions, caps)


def _missing_caps(options: RunOptions, profile: v1.Profile) -> dict[str, float]:
    return {
        option: max(min(value, _cap(profile.max, option)), _cap(profile.defaults, option))
        for option, (_, value) in GENEROUS.items()
        if options.get(option) is None
    }


def _cap(allowance: v1.Allowance, option: str) -> float:
    return cast(float, getattr(allowance.caps, GENEROUS[option][0]))


async def _caps_to_halve(client: AsyncClient, options: RunOptions) -> set[str]:
    """Returns the caps that may be too large. If the host is only busy, a Run can wait for room instead."""
    try:
        await client.dry_run(**options)
    except errors.Error as error:
        if named := {option for option, (field, _) in GENEROUS.items() if error.field == f"caps.{field}"}:
            return named
        # A full host gets no emptier by waiting, unless it has Runs that will end.
        is_full = error.reason in ("HOST_FULL", "QUOTA_EXCEEDED")
        if is_full and (error.retry_after is None or not await client.list_runs()):
            return {"memory", "disk"}
        if error.retry_after is None:
            raise
    return set()
