"""Chooses the caps for which a service has no limit.

Docker would apply no limit at all. A profile's defaults suit a short script, and could lower an eval's score.
"""

import os
from collections.abc import Callable, Mapping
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
    """Chooses caps once for each set of profiles and limits, so that all of a task's samples get the same."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show = show
        # For each service, the caps that were chosen and the profile's defaults.
        self._chosen: dict[object, list[tuple[dict[str, float], v1.Allowance]]] = {}

    async def add_to(self, client: AsyncClient, services: Mapping[str, RunOptions]) -> dict[str, RunOptions]:
        """Adds each cap that a service lacks. None is below the profile's default, or above its maximum."""
        if (key := _key(services)) not in self._chosen:
            self._chosen.setdefault(key, [await self._choose(client, each) for each in services.values()])
        return {
            name: options | cast(RunOptions, caps)
            for (name, options), (caps, _) in zip(services.items(), self._chosen[key], strict=True)
        }

    def halve(self, services: Mapping[str, RunOptions]) -> bool:
        """Halves the memory and the disk that `add_to` chose. Returns False if they are at their least."""
        has_changed = False
        for name, (caps, defaults) in zip(services, self._chosen.get(_key(services), ()), strict=False):
            if (smaller := _halved(caps, {"memory", "disk"}, defaults)) != caps:
                caps.update(smaller)
                has_changed = True
                self._show(f"There is no room for larger caps, so the service {name} gets {caps}.")
        return has_changed

    def clear(self) -> None:
        self._chosen.clear()

    async def _choose(
        self, client: AsyncClient, options: RunOptions
    ) -> tuple[dict[str, float], v1.Allowance]:
        name = options.get("profile") or "default"
        profile = next((profile for profile in await client.list_profiles() if profile.name == name), None)
        if profile is None:
            raise errors.NotFound(f"there is no profile {name!r} that you may use")
        caps = generous = _missing_caps(options, profile)
        while too_large := await _caps_to_halve(client, options | cast(RunOptions, caps)):
            smaller = _halved(caps, too_large, profile.defaults)
            if smaller == caps:
                # Smaller caps do not help. Creating the Run will wait for room, or say what is wrong.
                # Waiting never adds CPUs, so that cap stays reduced.
                return generous | ({"cpus": caps["cpus"]} if "cpus" in caps else {}), profile.defaults
            caps = smaller
        if caps != generous:
            self._show(f"There is no room for larger caps, so a service without limits gets {caps}.")
        return caps, profile.defaults


def _key(services: Mapping[str, RunOptions]) -> object:
    return tuple(each.get(name) for each in services.values() for name in ["profile", "backend", *GENEROUS])


def _halved(caps: dict[str, float], options: set[str], defaults: v1.Allowance) -> dict[str, float]:
    return {
        option: max(value // 2, _cap(defaults, option)) if option in options else value
        for option, value in caps.items()
    }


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
