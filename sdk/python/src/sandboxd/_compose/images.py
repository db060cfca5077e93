"""Builds or pulls the images of services, once for all the Runs that use them."""

import asyncio
import math
import secrets
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from sandboxd import AsyncClient, RunOptions, errors, v1
from sandboxd._compose.service import OPEN_NETWORK_VARIABLE, Build, Service

# The architectures that `platform` can name, each with the kernel's name for it.
MACHINES = {"amd64": "x86_64", "x86_64": "x86_64", "arm64": "aarch64", "aarch64": "aarch64"}


class ServiceImages:
    """The images that one process has built. Their names start with `prefix`, and progress goes to `show`."""

    def __init__(self, prefix: str, show: Callable[[str], None]) -> None:
        self.prefix, self._show = prefix, show
        # Builds are told apart by their `repr`, which has all of their settings.
        self._names: dict[str, str] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._checked_platforms: set[str] = set()

    async def prepare(self, client: AsyncClient, service: Service) -> RunOptions:
        """Makes sure that the daemon has the service's image, and returns the options for a Run of it."""
        options = service.options
        if service.build:
            options = options | {"image": await self._build_once(client, service.name, service.build)}
        try:
            # A lack of capacity does not matter, because creating a Run can wait for it.
            with suppress(errors.ResourceExhausted):
                await client.dry_run(**options)
            is_missing = False
        except errors.NotFound as error:
            if error.reason != "IMAGE_NOT_FOUND" or service.must_not_pull or service.build:
                raise
            self._show(f"{service.name}: pulling {options.get('image')}")
            is_missing = True
        # A caller who is not an admin can pull an image only by creating a Run of it.
        if is_missing or (service.platform and service.platform not in self._checked_platforms):
            async with client.create_run(wait=math.inf, **options) as run:
                if service.platform:
                    _check_platform(service.platform, await run.files.read_text("/proc/sys/kernel/arch"))
                    self._checked_platforms.add(service.platform)
        return options

    async def remove_all(self, client: AsyncClient) -> None:
        """Removes the images that were built. Their steps stay in the daemon's cache."""
        names, self._names = self._names.values(), {}
        self._locks.clear()
        self._checked_platforms.clear()
        for name in names:
            await remove_unless_in_use(client, name)

    async def _build_once(self, client: AsyncClient, service_name: str, build: Build) -> str:
        key = repr(build)
        async with self._locks[key]:
            if key not in self._names:
                self._names[key] = await self._build(client, service_name, build)
            return self._names[key]

    async def _build(self, client: AsyncClient, service_name: str, build: Build) -> str:
        def show(event: v1.BuildImageResponse) -> None:
            if event.HasField("step"):
                step, suffix = event.step, " (cached)" if event.step.cached else ""
                self._show(f"{service_name}: [{step.number}/{step.total}] {step.instruction}{suffix}")
            elif event.warning:
                self._show(f"{service_name}: {event.warning}")

        # The name is not the service's `image`, which a build by an admin would replace for every caller.
        name = f"{self.prefix}{secrets.token_hex(8)}:latest"
        try:
            await client.build_image(name, build.context, **(build.options | {"progress": show}))
        except errors.BuildFailed as error:
            error.add_note(f"If the step needs the network, set {OPEN_NETWORK_VARIABLE}=1.")
            raise
        return name


async def remove_unless_in_use(client: AsyncClient, name: str) -> None:
    try:
        await client.remove_image(name)
    except errors.Error as error:
        if error.reason != "IMAGE_IN_USE":
            raise


def _check_platform(platform: str, machine: str) -> None:
    system, _, rest = platform.lower().partition("/")
    if system != "linux" or (rest and MACHINES.get(rest.partition("/")[0]) != machine.strip()):
        raise ValueError(
            f"sandboxd cannot honour `platform: {platform}`, because its host is {machine.strip()!r} and it "
            "emulates no other; use a host of that platform"
        )
