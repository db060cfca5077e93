"""Helpers that let cleanup finish even if the task that needs it is canceled.

This module also has `Resource`, the base of every class that works with `async with`.
"""

import asyncio
import functools
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import ContextVar
from typing import Any, ParamSpec, Self, TypeVar

log = logging.getLogger("sandboxd")

# How long a canceled task waits for the daemon to stop the work that the task had started.
CLEANUP_TIMEOUT_SECONDS = 5.0
# How long cleanup may delay the end of an event loop or of the program.
SHUTDOWN_TIMEOUT_SECONDS = 60.0

# True while a resource is being opened by `async with`, which means that it must always be released.
opening_for_with_block: ContextVar[bool] = ContextVar("sandboxd_is_for_block", default=False)

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R", bound="Resource")

# Strong references to the running tasks, because an event loop keeps only weak ones.
_running_tasks: set[asyncio.Task[Any]] = set()


class CleanupTask(asyncio.Task[T]):
    """A task whose cancellation takes effect only after a delay.

    When `asyncio.run` ends, it cancels every task and waits for them. The delay gives cleanup time to finish.
    """

    def cancel(self, msg: Any = None) -> bool:
        self.get_loop().call_later(SHUTDOWN_TIMEOUT_SECONDS, super().cancel, msg)
        return not self.done()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a task that cannot be garbage-collected before it finishes."""
    return _keep_reference(asyncio.create_task(work))


def spawn_cleanup(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a `CleanupTask`, for work that would leak something in the daemon if it were interrupted."""
    return _keep_reference(CleanupTask(work))


async def finish_cleanup() -> None:
    """Waits for the cleanup tasks that are still running on this event loop."""
    deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
    while (remaining := deadline - time.monotonic()) > 0:
        tasks = [task for task in asyncio.all_tasks() if isinstance(task, CleanupTask)]
        if not tasks:
            return
        await asyncio.wait(tasks, timeout=remaining)


def _keep_reference(task: asyncio.Task[T]) -> asyncio.Task[T]:
    _running_tasks.add(task)
    task.add_done_callback(_running_tasks.discard)
    return task


async def run_shielded(work: Coroutine[Any, Any, None], *, unwinding: bool) -> None:
    """Runs `work` to its end in a cleanup task, even if the calling task is canceled.

    Set `unwinding` if another exception is already propagating. In that case, and after a cancellation, a
    failure of `work` is only logged, and the caller waits for at most `CLEANUP_TIMEOUT_SECONDS` while the
    work continues in the background.
    """

    async def attempt() -> None:
        try:
            await work
        except Exception as error:
            if not (unwinding or cancel):
                raise
            log.warning("cannot clean up: %s", error)

    cancel: asyncio.CancelledError | None = None
    task = spawn_cleanup(attempt())
    deadline = time.monotonic() + CLEANUP_TIMEOUT_SECONDS if unwinding else math.inf
    # This is a loop because anyio raises the cancellation again at every await.
    while not task.done() and (remaining := deadline - time.monotonic()) > 0:
        try:
            await asyncio.wait([task], timeout=min(remaining, CLEANUP_TIMEOUT_SECONDS))
        except asyncio.CancelledError as error:
            cancel, deadline = error, min(deadline, time.monotonic() + CLEANUP_TIMEOUT_SECONDS)
    if cancel:
        raise cancel
    if task.done():
        task.result()
    else:
        log.warning("stopped waiting for the daemon to clean up")


async def await_or_undo(task: asyncio.Task[T], undo: Callable[[T], Awaitable[object]]) -> T:
    """Returns the result of `task`. If the caller is canceled, lets `task` finish and undoes its result.

    This is for a request that the daemon carries out anyway, and whose response identifies what to undo.
    """

    async def finish_and_undo() -> None:
        await undo(await task)

    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        await run_shielded(finish_and_undo(), unwinding=True)
        raise
    return task.result()


class Resource(ABC):
    """An object that is released when its `async with` block ends, for whatever reason."""

    @abstractmethod
    async def _release(self) -> None: ...

    def _on_enter(self) -> None:  # noqa: B027
        """Runs when a `with` block begins. It may be called on any thread."""

    async def __aenter__(self) -> Self:
        self._on_enter()
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        await run_shielded(self._release(), unwinding=error_type is not None)


class ResourceOpener(Coroutine[Any, Any, R]):
    """A coroutine that returns a resource. It can be awaited, or used directly in `async with`."""

    def __init__(self, work: Coroutine[Any, Any, R]) -> None:
        self._work = work

    def __await__(self) -> Generator[Any, None, R]:
        return self._work.__await__()

    def send(self, value: Any) -> Any:
        return self._work.send(value)

    def throw(self, *error: Any) -> Any:
        return self._work.throw(*error)

    def close(self) -> None:
        self._work.close()

    async def __aenter__(self) -> R:
        token = opening_for_with_block.set(True)
        try:
            self._resource = await self._work
        finally:
            opening_for_with_block.reset(token)
        return await self._resource.__aenter__()

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        await self._resource.__aexit__(error_type)


def returns_resource(function: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, ResourceOpener[R]]:
    """Decorates an async function, so that both `await function()` and `async with function()` work."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> ResourceOpener[R]:
        return ResourceOpener(function(*args, **kwargs))

    return wrapper
