"""Cleaning up, in a task that may have been canceled."""

import asyncio
import functools
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, ParamSpec, Self, TypeVar

log = logging.getLogger("sandboxd")

# How long a canceled task waits for the daemon to stop what it had started.
WIND_DOWN_SECONDS = 5.0

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R", bound="Resource")

# A loop holds its tasks only weakly.
_running: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


async def see_through(work: Coroutine[Any, Any, None], *, unwinding: bool) -> None:
    """Finishes `work` though this task is canceled. While `unwinding`, a failure is only logged."""

    async def attempt() -> None:
        try:
            await work
        except Exception as error:
            if not (unwinding or cancel):
                raise
            log.warning("cannot clean up: %s", error)

    cancel: asyncio.CancelledError | None = None
    task = spawn(attempt())
    deadline = time.monotonic() + WIND_DOWN_SECONDS if unwinding else math.inf
    # A loop, because anyio cancels again at every await.
    while not task.done() and (left := deadline - time.monotonic()) > 0:
        try:
            await asyncio.wait([task], timeout=min(left, WIND_DOWN_SECONDS))
        except asyncio.CancelledError as error:
            cancel, deadline = error, min(deadline, time.monotonic() + WIND_DOWN_SECONDS)
    if cancel:
        raise cancel
    if task.done():
        task.result()
    else:
        log.warning("stopped waiting for the daemon to clean up")


async def undone_if_canceled(work: Coroutine[Any, Any, T], undo: Callable[[T], Awaitable[object]]) -> T:
    """For a request that goes on in the daemon, and whose answer alone says what there is to undo."""
    task = spawn(work)

    async def finish_and_undo() -> None:
        await undo(await task)

    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        await see_through(finish_and_undo(), unwinding=True)
        raise
    return task.result()


class Resource(ABC):
    """What `async with` releases, whatever ends the block."""

    @abstractmethod
    async def _release(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await see_through(self._release(), unwinding=kind is not None)


class Opening(Coroutine[Any, Any, R]):
    """Await it to get the resource, or use it with `async with` as it is."""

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
        self._resource = await self._work
        return self._resource

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._resource.__aexit__(kind)


def opens(function: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, Opening[R]]:
    @functools.wraps(function)
    def opening(*args: P.args, **kwargs: P.kwargs) -> Opening[R]:
        return Opening(function(*args, **kwargs))

    return opening
