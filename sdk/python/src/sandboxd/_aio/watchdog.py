"""`Watchdog`, which ends the requests that are waiting for a local daemon that has stopped answering.

A request cannot simply have a deadline, because a command may rightly be silent for hours. So while requests
are waiting, the watchdog sends a small request of its own, the probe, which a healthy daemon answers at once.

gRPC's keepalive pings do this job for a remote daemon. They are not enough on a Unix socket: once an upload
has filled the socket's buffer, gRPC can send no ping, and so never starts the ping's timeout.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from sandboxd import errors

PROBE_INTERVAL_SECONDS = 5
# The least time that a probe gets, so that a short `patience` does not end requests to a busy daemon.
MIN_PROBE_TIMEOUT_SECONDS = 10


class Watchdog:
    """Watches the requests of one connection.

    It counts time in ticks of one second on the event loop. So the daemon is not blamed for time during which
    the loop was blocked or this process was suspended.
    """

    def __init__(self, address: str, patience: float, send_probe: Callable[[], grpc.aio.Call]) -> None:
        self._address, self._send_probe = address, send_probe
        self._timeout = max(patience, MIN_PROBE_TIMEOUT_SECONDS)
        # The tasks that are in a `watch` block, each with whether the watchdog has canceled it.
        self._tasks: dict[asyncio.Task[Any], bool] = {}
        self._probe: grpc.aio.Call | None = None
        self._seconds_since_probe = 0
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Interrupts the block with `ConnectionLost` if the daemon hangs."""
        task = asyncio.current_task()
        assert task is not None
        if task in self._tasks:
            # A callback has made a request in the middle of another. The outer block covers both.
            yield
            return
        earlier_cancels, self._tasks[task] = task.cancelling(), False
        self._timer = self._timer or task.get_loop().call_later(1, self._tick)
        try:
            yield
        except asyncio.CancelledError:
            # A cancellation that also came from elsewhere is passed on.
            if self._tasks[task] and task.uncancel() <= earlier_cancels:
                raise errors.ConnectionLost(
                    f"the daemon at {self._address} has not answered for {self._timeout:g} s, so it is "
                    "probably hung or stopped; it may still carry out this request"
                ) from None
            raise
        finally:
            del self._tasks[task]

    def stop(self) -> None:
        """Stops probing, because the connection is closing."""
        if self._timer:
            self._timer.cancel()

    def _tick(self) -> None:
        if not self._tasks:
            self._timer = None
            return
        self._timer = asyncio.get_running_loop().call_later(1, self._tick)
        self._seconds_since_probe += 1
        # A probe that failed is done too. The requests then see the broken connection for themselves.
        if self._probe is None or self._probe.done():
            if self._seconds_since_probe >= PROBE_INTERVAL_SECONDS:
                self._probe, self._seconds_since_probe = self._send_probe(), 0
        elif self._seconds_since_probe >= self._timeout:
            for task in [task for task, is_canceled in self._tasks.items() if not is_canceled]:
                # The base class's method is called, because a `CleanupTask` delays its own.
                self._tasks[task] = asyncio.Task.cancel(task)
