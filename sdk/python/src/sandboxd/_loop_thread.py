"""Runs coroutines for the blocking classes, on one event loop in a background thread."""

import asyncio
import atexit
import concurrent.futures
import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from sandboxd._aio.tasks import finish_cleanup, run_shielded

T = TypeVar("T")

_loops_lock = threading.Lock()
# The loops are keyed by process id, because the loop's thread does not survive a fork.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _get_loop() -> asyncio.AbstractEventLoop:
    with _loops_lock:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="sandboxd", daemon=True).start()
        return _loops[os.getpid()]


@atexit.register
def _finish_before_exit() -> None:
    """Waits for background cleanup, such as after an interrupt, before the exit stops the loop's thread."""
    if os.getpid() in _loops:
        run_blocking(finish_cleanup())


class _BackgroundTask(Generic[T]):
    """A task on the background loop, which other threads can cancel and wait for.

    Unlike the future that `run_coroutine_threadsafe` returns, it can still be waited for after it has been
    canceled.
    """

    def __init__(self, work: Awaitable[T]) -> None:
        self.finished: concurrent.futures.Future[asyncio.Future[T]] = concurrent.futures.Future()
        self.finished.set_running_or_notify_cancel()
        _get_loop().call_soon_threadsafe(self._start, work)

    def cancel(self) -> None:
        _get_loop().call_soon_threadsafe(lambda: self._task.cancel())

    def _start(self, work: Awaitable[T]) -> None:
        self._task = asyncio.ensure_future(work)
        self._task.add_done_callback(self.finished.set_result)


def run_blocking(work: Awaitable[T], undo: Callable[[T], Awaitable[object]] | None = None) -> T:
    """Runs `work` on the background loop, and blocks until it returns.

    An interrupt cancels the work, and is raised again once the work has cleaned up. A second interrupt is
    raised at once. If the work finished before the cancellation reached it, `undo` is called with the result,
    which the caller will never receive.
    """
    if asyncio._get_running_loop() is _get_loop():
        if inspect.iscoroutine(work):
            work.close()
        raise RuntimeError("a callback cannot call a blocking method, which would wait forever")
    background = _BackgroundTask(work)
    try:
        task = background.finished.result()
    except BaseException:
        background.cancel()
        task = background.finished.result()
        if undo and not task.cancelled() and not task.exception():
            run_blocking(undo(task.result()))
        raise
    return task.result()


async def run_async(work: Awaitable[T]) -> T:
    """Runs `work` on the background loop for a caller on another loop, and passes a cancellation on."""
    background = _BackgroundTask(work)

    async def finish() -> None:
        await asyncio.wrap_future(background.finished)

    try:
        return (await asyncio.wrap_future(background.finished)).result()
    except asyncio.CancelledError:
        background.cancel()
        await run_shielded(finish(), unwinding=True)
        raise
