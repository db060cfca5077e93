"""Builds or pulls the images of services, once for all the Runs that use them."""

import asyncio
import hashlib
import secrets
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from sandboxd import AsyncClient, AsyncRun, RunOptions, errors, v1
from sandboxd._compose.create import create_run
from sandboxd._compose.service import OPEN_NETWORK_VARIABLE, Build, Service
from sandboxd._compose.values import ComposeError
from sandboxd._compose.volumes import Content, find_contents

# The architectures that `platform` can name, each with the kernel's name for it.
MACHINES = {"amd64": "x86_64", "x86_64": "x86_64", "arm64": "aarch64", "aarch64": "aarch64"}
# A Run starts here if nothing names a working directory. Docker then uses the root folder.
DEFAULT_WORKDIR = "/workspace"
# From the value 1, a process can trace only its descendants, unless it has a capability that no Run has.
PTRACE_SCOPE = "/proc/sys/kernel/yama/ptrace_scope"


@dataclass
class PreparedImage:
    """What a first Run has shown about a service's image."""

    image: v1.Image
    options: RunOptions
    """The options for a Run of the service."""
    volume_contents: dict[str, Content]


class ServiceImages:
    """The images that one process has prepared for `framework`. Progress goes to `show`."""

    def __init__(self, framework: str, show: Callable[[str], None]) -> None:
        self._framework, self._show = framework, show
        # Builds are told apart by their `repr`, which has all of their settings.
        self._names: dict[str, str] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._tried: dict[str, PreparedImage] = {}

    async def prepare(
        self, client: AsyncClient, service: Service, labels: Mapping[str, str]
    ) -> PreparedImage:
        """Makes sure that the daemon has the service's image."""
        options = service.options | {"labels": labels}
        if service.is_offline:
            options |= {"allow": (), "host_ports": ()}
        options["omit_profile_egress"] = service.is_offline or service.has_exact_egress
        if service.build:
            options["image"] = await self._build_once(client, service.name, service.build)
        settings = [options.get(name) for name in ["image", "profile", "workdir", "ulimits"]]
        key = repr(
            [service.platform, service.needs_ptrace, service.volumes, service.nocopy_volumes, *settings]
        )
        async with self._locks[key]:
            if key not in self._tried:
                self._tried[key] = await self._try_image(client, service, options)
            return replace(self._tried[key], options=options | self._tried[key].options)

    async def forget(self, client: AsyncClient, *, remove: bool) -> None:
        """Forgets every image. With `remove`, it removes the built ones, but not their cached steps."""
        names, self._names = self._names.values(), {}
        self._locks.clear()
        self._tried.clear()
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

    async def _try_image(self, client: AsyncClient, service: Service, options: RunOptions) -> PreparedImage:
        """Creates one Run, which pulls a missing image. The result has only the options to add."""
        if service.pull_policy == "always" and not service.build:
            await self._update(client, service.name, str(options.get("image")))
        try:
            await client.dry_run(**options)
        except errors.Error as error:
            if error.reason == "IMAGE_NOT_FOUND" and service.pull_policy != "never":
                self._show(f"{service.name}: pulling {options.get('image')}")
            elif error.retry_after is None:
                raise
        async with await create_run(client, options) as run:
            if service.platform:
                _check_platform(service.platform, (await run.exec(["uname", "-m"])).check().stdout)
            if options.get("ulimits"):
                await _check_ulimits(run)
            if service.needs_ptrace:
                await _check_ptrace(run)
            # The image `host` and the installed images have no config.
            image = await run.get_image() if run.info.image_digest else v1.Image()
            has_workdir = options.get("workdir") or image.defaults.workdir
            keeps_workdir = has_workdir or run.info.defaults.workdir != DEFAULT_WORKDIR
            extra: RunOptions = {} if keeps_workdir else {"workdir": "/"}
            return PreparedImage(image, extra, await find_contents(run, service))

    async def _update(self, client: AsyncClient, service_name: str, image: str) -> None:
        self._show(f"{service_name}: updating {image}")
        try:
            await client.pull_image(image)
        except errors.PermissionDenied:
            self._show(f"{service_name}: only an admin may update an image, so the daemon's copy is used")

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
        raise ComposeError(
            f"sandboxd cannot honour `platform: {platform}`, because its host is {machine.strip()!r} and it "
            "emulates no other; use a host of that platform"
        )


async def _check_ptrace(run: AsyncRun) -> None:
    with suppress(errors.NotFound):
        if (await run.files.read(PTRACE_SCOPE)).strip() != b"0":
            raise ComposeError(
                "sandboxd cannot honour `cap_add: SYS_PTRACE` while the Run's kernel restricts ptrace; set "
                "kernel.yama.ptrace_scope to 0, or remove the key if the task traces only what it starts"
            )


async def _check_ulimits(run: AsyncRun) -> None:
    """Only the start of a command shows whether a limit is above what the daemon may grant."""
    result = await run.exec(["true"])
    if result.call.result.start_failure not in (v1.START_FAILURE_UNSPECIFIED, v1.START_FAILURE_NOT_FOUND):
        raise ComposeError(f"no command starts with the service's `ulimits`; lower them: {result.message}")
