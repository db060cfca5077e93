"""Builds or pulls the images of services, once for all the Runs that use them."""

import asyncio
import hashlib
import secrets
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress

from sandboxd import AsyncClient, RunOptions, errors, v1
from sandboxd._compose.service import OPEN_NETWORK_VARIABLE, Build, Service
from sandboxd._compose.start import create_run, get_image

# The architectures that `platform` can name, each with the kernel's name for it.
MACHINES = {"amd64": "x86_64", "x86_64": "x86_64", "arm64": "aarch64", "aarch64": "aarch64"}
# A Run starts here if nothing names a working directory. Docker then uses the root folder.
DEFAULT_WORKDIR = "/workspace"


class ServiceImages:
    """The images that one process has prepared for `framework`. Progress goes to `show`."""

    def __init__(self, framework: str, show: Callable[[str], None]) -> None:
        self._framework, self._show = framework, show
        # Builds are told apart by their `repr`, which has all of their settings.
        self._names: dict[str, str] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._extra_options: dict[tuple[object, ...], RunOptions] = {}

    async def prepare(self, client: AsyncClient, service: Service, labels: Mapping[str, str]) -> RunOptions:
        """Makes sure that the daemon has the service's image, and returns the options for a Run of it."""
        options = service.options | {"labels": labels}
        if service.build:
            options["image"] = await self._build_once(client, service.name, service.build)
        key = (service.platform, *(options.get(name) for name in ["image", "profile", "workdir"]))
        if key not in self._extra_options:
            self._extra_options[key] = await self._try_image(client, service, options)
        return options | self._extra_options[key]

    async def forget(self, client: AsyncClient, *, remove: bool) -> None:
        """Forgets every image. With `remove`, it removes the built ones, but not their cached steps."""
        names, self._names = self._names.values(), {}
        self._locks.clear()
        self._extra_options.clear()
        for name in names if remove else ():
            await _remove_unless_in_use(client, name)

    async def remove_leftovers(self, client: AsyncClient) -> None:
        """Removes the unused images that any process of this caller has built for the framework."""
        # A caller who may not list images cannot have built any.
        with suppress(errors.PermissionDenied):
            prefix = await self._prefix(client)
            for image in await client.list_images():
                if image.name.startswith(prefix):
                    await _remove_unless_in_use(client, image.name)

    async def _try_image(self, client: AsyncClient, service: Service, options: RunOptions) -> RunOptions:
        """Creates one Run, which pulls a missing image. Returns Docker's working directory, if it differs."""
        try:
            await client.dry_run(**options)
        except errors.Error as error:
            if error.reason == "IMAGE_NOT_FOUND" and not service.must_not_pull:
                self._show(f"{service.name}: pulling {options.get('image')}")
            elif error.retry_after is None:
                raise
        async with await create_run(client, options) as run:
            if service.platform:
                _check_platform(service.platform, (await run.exec(["uname", "-m"])).check().stdout)
            has_workdir = options.get("workdir") or (await get_image(run)).defaults.workdir
            return {} if has_workdir or run.info.defaults.workdir != DEFAULT_WORKDIR else {"workdir": "/"}

    async def _prefix(self, client: AsyncClient) -> str:
        caller = hashlib.sha256((await client.get_host()).caller.encode()).hexdigest()[:8]
        return f"{self._framework}-{caller}-"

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
        name = f"{await self._prefix(client)}{secrets.token_hex(8)}:latest"
        try:
            await client.build_image(name, build.context, **(build.options | {"progress": show}))
        except errors.BuildFailed as error:
            if "--allow" in str(error):
                error.add_note(
                    "In an eval, list the host under `x-sandboxd.allow` in a compose file, or set "
                    f"{OPEN_NETWORK_VARIABLE}=1 to allow every public host."
                )
            raise
        return name


async def _remove_unless_in_use(client: AsyncClient, name: str) -> None:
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
