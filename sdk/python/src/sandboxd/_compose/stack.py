"""`Stack`, the running services of one sample. It starts them as `docker compose up --wait` would."""

import asyncio
from collections.abc import Mapping
from logging import getLogger

from sandboxd import AsyncRun, errors, v1
from sandboxd._aio.tasks import run_shielded, spawn
from sandboxd._compose.create import destroy_all
from sandboxd._compose.differences import Differences
from sandboxd._compose.process import ServiceProcess
from sandboxd._compose.project import COMPLETED, HEALTHY, Project
from sandboxd._compose.service import Service
from sandboxd._compose.values import ComposeError
from sandboxd._compose.volumes import is_full

log = getLogger(__name__)


class Stack:
    """The Runs of one sample, from `Launcher.start`. Each attribute has an entry for each service."""

    def __init__(self, project: Project, runs: dict[str, AsyncRun], images: Mapping[str, v1.Image]) -> None:
        services = self._services = project.services
        names = frozenset(
            host.lower() for each in services.values() for hosts in each.networks.values() for host in hosts
        )
        self.runs = {name: runs[name] for name in services}
        self.differences = {name: Differences(services[name].is_offline, names) for name in runs}
        self.max_timeouts: dict[str, float] = {}
        """The longest timeout that the Run's profile allows a call, in seconds."""
        self.ports: dict[str, dict[int, int]] = {name: {} for name in runs}
        """The port on 127.0.0.1 for each port that the service publishes."""
        self._processes = {
            name: ServiceProcess(run, services[name], images[name], self.differences[name])
            for name, run in runs.items()
        }
        self._stopped: set[str] = set()

    async def collect_differences(self) -> Differences:
        """Brings `differences` up to date, and returns those of all the services together."""
        await asyncio.gather(*map(self._collect, self.runs.keys() - self._stopped))
        total = Differences()
        for differences in self.differences.values():
            total.update(differences)
        return total

    async def stop_service(self, name: str) -> None:
        """Destroys the Run of one service. That does not count as the service's failure."""
        if name not in self._stopped:
            await self._collect(name)
            self._stopped.add(name)
            self._processes[name].stop_supervising()
            await self.runs[name].destroy()

    async def stop(self, destroy: bool = True) -> None:
        """Destroys the Runs. Without `destroy` they stay, but their services are no longer restarted."""
        for process in self._processes.values():
            process.stop_supervising()
        if destroy:
            self._stopped.update(self.runs)
            await run_shielded(destroy_all(self.runs.values()), unwinding=False)

    async def start_services(self) -> None:
        """Starts each service once its dependencies are ready, and waits until all are healthy."""
        for name, run in self.runs.items():
            await self._set_up(run, self._services[name])
        started: dict[str, asyncio.Task[None]] = {}
        healthy: dict[str, asyncio.Task[bool]] = {}

        async def start(service: Service) -> None:
            for name, condition in service.depends_on.items():
                await started[name]
                if condition == COMPLETED:
                    await self._processes[name].wait_until_completed()
                elif condition == HEALTHY and not await healthy[name]:
                    raise ComposeError(f"{service.name} waits for {name}, which has ended and is not healthy")
            await self._processes[service.name].start()

        async def become_healthy(name: str) -> bool:
            await started[name]
            return await self._processes[name].wait_until_healthy()

        for name, service in self._services.items():
            started[name], healthy[name] = spawn(start(service)), spawn(become_healthy(name))
        tasks: list[asyncio.Task[object]] = [*started.values(), *healthy.values()]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _set_up(self, run: AsyncRun, service: Service) -> None:
        # A daemon that does not know `omit_profile_egress` ignores it.
        if service.is_offline and (run.info.egress.allow or run.info.egress.host_ports):
            await run.revoke_all()
        profile = await run.get_profile()
        self.max_timeouts[service.name] = profile.max.timeout.ToTimedelta().total_seconds()
        await run.keep_alive(service.options.get("ttl") or profile.defaults.ttl.ToTimedelta())
        for port, local_port in service.ports:
            try:
                self.ports[service.name][port] = (await run.forward(port, local_port=local_port)).port
            except (OSError, ValueError) as error:
                log.warning("The port %d of the service %s is not published: %s", port, service.name, error)

    async def _collect(self, name: str) -> None:
        differences = self.differences[name]
        try:
            info = await self.runs[name].refresh()
        except errors.Error as error:
            differences.failures.setdefault(name, f"It was lost: {error}")
            return
        differences.add_usage(info.usage)
        if info.end_reason:
            differences.failures[name] = f"Its Run has ended: {info.end_reason}"
            return
        await self._processes[name].notice_failure()
        for volume in self._services[name].volumes:
            if not volume.read_only and await is_full(self.runs[name], str(volume.target)):
                differences.caps.add(f"volume {volume.name}")
