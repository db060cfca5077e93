"""`Launcher`, which prepares compose projects once and starts them for each sample."""

import asyncio
from collections.abc import Callable, Mapping
from logging import getLogger

from sandboxd import AsyncClient, AsyncRun, errors, v1
from sandboxd._aio.tasks import run_shielded
from sandboxd._compose.caps import GenerousCaps
from sandboxd._compose.create import create_run, create_runs, destroy_all
from sandboxd._compose.images import PreparedImage, ServiceImages
from sandboxd._compose.project import HEALTHY, Project
from sandboxd._compose.stack import Stack
from sandboxd._compose.values import ComposeError
from sandboxd._compose.volumes import creation_order

log = getLogger(__name__)

MAX_LABEL_BYTES = 256


class Launcher:
    """Remembers the images and the caps that it has prepared for `framework`. Progress goes to `show`.

    Launchers that share `caps` give equal services the same caps.
    """

    def __init__(self, framework: str, show: Callable[[str], None], caps: GenerousCaps | None = None) -> None:
        self._images, self._caps = ServiceImages(framework, show), caps or GenerousCaps(show)
        self._owns_caps = caps is None
        self._warned: set[str] = set()
        self._creation_lock = asyncio.Lock()

    async def prepare(self, client: AsyncClient, project: Project, labels: Mapping[str, str] = {}) -> None:
        """Builds or pulls the images, and checks that the daemon can create all of the project's Runs."""
        if not _is_plain(project):
            runs, _ = await self._create(client, project, labels, wait=False)
            await run_shielded(destroy_all(runs.values()), unwinding=False)

    async def start(self, client: AsyncClient, project: Project, labels: Mapping[str, str] = {}) -> Stack:
        """Starts the project for one sample. Its Runs stay alive for as long as `client` is open."""
        stack = Stack(project, *await self._create(client, project, labels, wait=True))
        try:
            await stack.start_services()
        except BaseException:
            await run_shielded(stack.stop(), unwinding=True)
            raise
        return stack

    async def forget(self, client: AsyncClient, *, remove: bool) -> None:
        """Makes the next project build again. With `remove`, it removes the images that were built."""
        if self._owns_caps:
            self._caps.clear()
        self._warned.clear()
        # A lock belongs to one event loop, and the next eval may have another.
        self._creation_lock = asyncio.Lock()
        await self._images.forget(client, remove=remove)

    async def remove_leftovers(self, client: AsyncClient) -> None:
        """Removes the unused images that any process of this caller has built for the framework."""
        await self._images.remove_leftovers(client)

    async def _create(
        self, client: AsyncClient, project: Project, labels: Mapping[str, str], wait: bool
    ) -> tuple[dict[str, AsyncRun], dict[str, v1.Image]]:
        labels = {
            key: text.encode()[:MAX_LABEL_BYTES].decode(errors="ignore") for key, text in labels.items()
        }
        if _is_plain(project):
            [(name, service)] = project.services.items()
            return {name: await create_run(client, service.options | {"labels": labels})}, {name: v1.Image()}
        for warning in project.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning(warning)
        prepared: dict[str, PreparedImage] = {}
        for name, service in project.services.items():
            try:
                prepared[name] = await self._images.prepare(client, service, labels)
            except (errors.Error, ComposeError) as error:
                error.add_note(f"This concerns the service {name}.")
                raise
            for other, condition in service.depends_on.items():
                healthcheck = project.services[other].effective_healthcheck(prepared[other].image)
                if condition == HEALTHY and not healthcheck:
                    raise ComposeError(f"{name} waits for {other} to be healthy, which has no `healthcheck`")
        order = creation_order({name: each.volume_contents for name, each in prepared.items()})
        options = {name: prepared[name].options for name in order}
        images = {name: each.image for name, each in prepared.items()}
        if len(options) == 1:
            return await create_runs(client, project, options, self._caps, wait), images
        # Samples take turns, because two that each got half of their Runs would both have to start over.
        async with self._creation_lock:
            return await create_runs(client, project, options, self._caps, wait), images


def _is_plain(project: Project) -> bool:
    return all(service.is_plain_run for service in project.services.values())
