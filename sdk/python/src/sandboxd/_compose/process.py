"""Runs the command of one service: starts it, restarts it, and waits until it is healthy or has completed."""

import asyncio
import itertools
import re
import time
from contextlib import suppress

from sandboxd import AsyncCall, AsyncRun, Output, Result, errors, v1
from sandboxd._aio.tasks import spawn
from sandboxd._compose.differences import Differences
from sandboxd._compose.retry import despite_rate_limit
from sandboxd._compose.service import Healthcheck, Service
from sandboxd._compose.values import ComposeError

# The pause between health checks grows by this much each time, up to the service's interval.
POLL_STEP_SECONDS = 0.1
# As in Docker, the pause before a restart doubles up to a limit, unless the command had run for a while.
FIRST_RESTART_SECONDS, MAX_RESTART_SECONDS, STABLE_SECONDS = 0.1, 60, 10
SHOWN_OUTPUT = 500
# These commands only keep a container alive, which a Run does not need. They are left out, because the daemon
# can tell that a call has reached the cap on disk or processes most reliably if nothing else runs.
IDLE_COMMAND = re.compile(r"((/bin/)?(ba)?sh -c )?(sleep infinity|tail -f /dev/null)")


class ServiceProcess:
    """The command of a service. Its failures are recorded in `differences`. The Run outlives the command."""

    def __init__(self, run: AsyncRun, service: Service, image: v1.Image, differences: Differences) -> None:
        self._run, self._service, self._differences = run, service, differences
        self._argv = [] if service.is_plain_run else service.argv(image)
        self._healthcheck = service.effective_healthcheck(image)
        if not self._healthcheck and IDLE_COMMAND.fullmatch(" ".join(self._argv)):
            self._argv = []
        self._call: AsyncCall | None = None
        # This task ends when the command has ended for good, and returns whether it succeeded.
        self._supervisor: asyncio.Task[bool] | None = None

    async def start(self) -> None:
        if self._argv:
            call = await self._start_call()
            if call.info.result.ending == v1.ENDING_FAILED_TO_START:
                raise ComposeError(
                    f"the command of the service {self._service.name}: {call.info.result.message}"
                )
            self._supervisor = spawn(self._supervise(call))

    async def wait_until_completed(self) -> None:
        if self._supervisor and not await asyncio.shield(self._supervisor):
            raise self._failure()

    async def wait_until_healthy(self) -> bool:
        """Returns False if the command has completed without being healthy. Raises if it has failed."""
        check = self._healthcheck
        return await self._poll(check) if check else True

    async def notice_failure(self) -> None:
        """Records a failure that has happened but that the supervisor has not heard of yet."""
        if self._call and self._supervisor and not self._supervisor.done():
            with suppress(errors.Error):
                call = await self._run.get_call(self._call.id)
                if call.info.HasField("result"):
                    await self._record(call.info)

    def stop_supervising(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()

    async def _start_call(self) -> AsyncCall:
        service = self._service
        self._call = await despite_rate_limit(
            lambda: self._run.start(
                self._argv,
                terminal=(24, 80) if service.has_terminal else None,
                open_stdin=service.keeps_stdin_open,
                # What the last attempt left behind would hold on to its ports.
                kill_background=service.restart.max_times > 0,
            )
        )
        return self._call

    async def _supervise(self, call: AsyncCall) -> bool:
        restart, restarts, pause = self._service.restart, 0, FIRST_RESTART_SECONDS
        try:
            while True:
                started = time.monotonic()
                has_succeeded = await self._record(await self._wait_for_end(call))
                if restarts >= restart.max_times or (has_succeeded and not restart.after_success):
                    return has_succeeded
                pause = FIRST_RESTART_SECONDS if time.monotonic() - started > STABLE_SECONDS else pause
                await asyncio.sleep(pause)
                restarts, pause = restarts + 1, min(2 * pause, MAX_RESTART_SECONDS)
                call = await self._start_call()
        except errors.Error as error:
            self._differences.failures[self._service.name] = f"It was lost: {error}"
            return False

    async def _wait_for_end(self, call: AsyncCall) -> v1.Call:
        # `call.wait` would receive all that the service writes, and slow it down if this process is busy.
        connection = self._run._connection
        request = v1.WaitCallRequest(run_id=self._run.id, call_id=call.id, inline_output_bytes=0)
        return (await connection.send(connection.stubs.calls.WaitCall, request)).call

    async def _record(self, call: v1.Call) -> bool:
        """Records how the command has ended, and returns whether it succeeded."""
        result = Result(call, Output(b""), Output(b""), False)
        self._differences.add_result(result, is_timeout_capped=False)
        if not result.ok:
            failures, name = self._differences.failures, self._service.name
            has_exited = call.result.ending == v1.ENDING_EXITED
            cause = call.result.hint if has_exited else result.message
            summary = f"Its command ended with status {result.status}. {cause}".strip()
            # This stays if the output cannot be read any more.
            failures.setdefault(name, summary)
            ended = await self._run.get_call(call.id)
            stdout, stderr = await ended.output_so_far(max_output=2 * SHOWN_OUTPUT)
            failures[name] = f"{summary} Its last output was {(stdout.text + stderr.text)[-SHOWN_OUTPUT:]!r}"
        return result.ok

    async def _poll(self, check: Healthcheck) -> bool:
        """Gives the service as much time as Docker would, but checks more often, to be ready sooner."""
        first_start = time.monotonic()
        for failures in itertools.count(1):
            ended = self._supervisor if self._supervisor and self._supervisor.done() else None
            if ended and not ended.result():
                raise self._failure()
            start = time.monotonic()
            result = await despite_rate_limit(lambda: self._run.exec(check.argv, timeout=check.timeout))
            if result.ok or ended:
                break
            allowed = check.start_period + check.retries * (check.interval + time.monotonic() - start)
            if start - first_start >= allowed and failures >= check.retries:
                self._differences.add_usage((await self._run.refresh()).usage)
                output = (result.stdout + result.stderr)[-SHOWN_OUTPUT:]
                raise ComposeError(
                    f"the service {self._service.name} is unhealthy: its healthcheck has failed {failures} "
                    f"times, last with status {result.status} and the output {output!r}. {self._context()}"
                )
            await asyncio.sleep(min(check.interval, failures * POLL_STEP_SECONDS))
        return result.ok

    def _failure(self) -> ComposeError:
        return ComposeError(f"the service {self._service.name} has failed. {self._context()}")

    def _context(self) -> str:
        """Says what may have kept the service from starting, because such a sample gets no other report."""
        differences = self._differences
        caps, hosts = ", ".join(sorted(differences.caps)), ", ".join(sorted(differences.hosts)[:10])
        sentences = [
            caps and f"It has reached these caps: {caps}.",
            hosts and f"It was denied these hosts, which `x-sandboxd.allow` can grant: {hosts}.",
            differences.failures.get(self._service.name),
        ]
        return " ".join(filter(None, sentences))
