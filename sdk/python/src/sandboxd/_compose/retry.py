"""Repeats a request that has met a rate limit, which is not a sample's fault and must not lower its score."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from sandboxd import errors

T = TypeVar("T")


async def despite_rate_limit(request: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await request()
        except errors.Error as error:
            if error.reason != "RATE_LIMITED" or error.retry_after is None:
                raise
            await asyncio.sleep(error.retry_after)
