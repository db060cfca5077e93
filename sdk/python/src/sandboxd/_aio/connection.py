"""`Connection`, which holds the gRPC channel to the daemon and decides when to send a request again.

Every request of the SDK goes through it. It also tracks the work that must finish before the client closes.
"""

from __future__ import annotations

import asyncio
import math
import os
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any, Protocol, TypeVar

import grpc
from google.protobuf.duration_pb2 import Duration

from sandboxd import errors, v1
from sandboxd._aio.endpoint import CONNECT_TIMEOUT_SECONDS, DEFAULT_SOCKET, Endpoint
from sandboxd._aio.tasks import (
    CLEANUP_TIMEOUT_SECONDS,
    CleanupTask,
    Resource,
    await_or_undo,
    log,
    run_shielded,
    spawn,
    spawn_cleanup,
)
from sandboxd._aio.watchdog import Watchdog
from sandboxd._arguments import optional, to_local_path, to_seconds, to_text
from sandboxd._options import ClientOptions
from sandboxd._requests import reject_unknown_options
from sandboxd._status import to_error

# The default of the option `patience`. It equals the time for which a Run holds a call's output for a reader
# that has disconnected.
DEFAULT_OUTAGE_TIMEOUT_SECONDS = 60
# How long the daemon keeps an idempotency key that the SDK has generated.
KEY_TTL_SECONDS = 600
RETRY_DELAY_SECONDS = 0.1
UPLOAD_CLOSE_TIMEOUT_SECONDS = 1
CLOSED_MESSAGE = "the client has been closed"

Headers = tuple[tuple[str, str], ...]
T = TypeVar("T")
Request = TypeVar("Request")
Response = TypeVar("Response")


class KeyedRequest(Protocol):
    """A request that can carry an idempotency key."""

    idempotency_key: str

    @property
    def key_ttl(self) -> Duration: ...


class HasPageToken(Protocol):
    """A request for one page of a listing."""

    page_size: int
    page_token: str


class HasNextPageToken(Protocol):
    """A response with one page of a listing."""

    next_page_token: str


PagedRequest = TypeVar("PagedRequest", bound=HasPageToken)
PagedResponse = TypeVar("PagedResponse", bound=HasNextPageToken)


class Stubs:
    """The gRPC stubs of the services that the SDK uses, on one channel."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.channel = channel
        self.calls = v1.CallServiceStub(channel)
        self.code = v1.CodeServiceStub(channel)
        self.files = v1.FileServiceStub(channel)
        self.host = v1.HostServiceStub(channel)
        self.images = v1.ImageServiceStub(channel)
        self.mcp = v1.McpServiceStub(channel)
        self.ports = v1.PortServiceStub(channel)
        self.runs = v1.RunServiceStub(channel)
        self.snapshots = v1.SnapshotServiceStub(channel)


class Connection:
    """The connection that a client shares with its Runs, calls and MCP sessions."""

    def __init__(self, address: str | os.PathLike[str] | None, options: ClientOptions) -> None:
        reject_unknown_options(options, ClientOptions.__annotations__)
        address = optional(to_local_path, "address", address) or os.environ.get("SANDBOXD_ADDRESS")
        self.endpoint = Endpoint(address or DEFAULT_SOCKET, options)
        patience = optional(to_seconds, "patience", options.get("patience"))
        self._outage_timeout = DEFAULT_OUTAGE_TIMEOUT_SECONDS if patience is None else patience
        self._watchdog = Watchdog(
            self.endpoint.address, self._outage_timeout, lambda: self.stubs.host.GetHost(v1.GetHostRequest())
        )
        self._background_tasks: set[asyncio.Task[None]] = set()
        self._options = options
        self.entered_resources: set[Resource] = set()
        """The Runs and MCP sessions whose `with` block is open. `close` releases them."""
        # One future for each operation that `close` must wait for.
        self._pending_operations: set[asyncio.Future[None]] = set()
        self._has_answered = self._is_closing = self._is_closed = False

    @cached_property
    def stubs(self) -> Stubs:
        """The stubs. They are created on first use, because a channel is tied to the running event loop."""
        return Stubs(self.endpoint.open_channel(grpc.aio.secure_channel, grpc.aio.insecure_channel))

    @cached_property
    def upload_channel(self) -> grpc.Channel:
        """A blocking channel for uploads.

        `grpc.aio` often loses the status of a stream that the daemon refuses in the middle of a write.
        """
        return self.endpoint.open_channel(grpc.secure_channel, grpc.insecure_channel)

    @property
    def is_closing(self) -> bool:
        """Whether `close` has begun. It does not cancel a background task that is started after that."""
        return self._is_closing

    def set_key(self, request: KeyedRequest, caller_key: str | None) -> float:
        """Sets the request's idempotency key to `caller_key`, or to a random key if that is None.

        Returns the wall-clock time until which `retry` may send the request again.
        """
        if optional(to_text, "key", caller_key) == "":
            raise ValueError("the key is empty; leave it out to get a random one")
        request.idempotency_key = caller_key or f"sdk-{uuid.uuid4().hex}"
        if caller_key:
            return math.inf
        request.key_ttl.FromSeconds(KEY_TTL_SECONDS)
        # Use the wall clock, because it keeps running while this machine is suspended. Stop at half of the
        # key's lifetime, so that the last attempt has time to reach the daemon.
        return time.time() + KEY_TTL_SECONDS / 2

    def watch_for_hang(self) -> AbstractContextManager[None]:
        """Returns a context that raises `ConnectionLost` if a local daemon hangs.

        A remote daemon that hangs misses gRPC's keepalive pings instead, which breaks the connection.
        """
        return nullcontext() if self.endpoint.is_remote or self._is_closed else self._watchdog.watch()

    async def retry(
        self, attempt: Callable[[], Awaitable[T]], retry_until: float = math.inf, starts_over: bool = False
    ) -> T:
        """Calls `attempt`, and calls it again whenever the connection is lost.

        `attempt` must be safe to repeat until the wall-clock time `retry_until`. `ConnectionLost` is raised
        after that time, or once an outage has lasted for the client's `patience`. Set `starts_over` if a new
        attempt loses the progress of the one before it.
        """
        with self.watch_for_hang():
            await self._check_first_contact()
            return await self._retry(attempt, retry_until, starts_over)

    async def _retry(self, attempt: Callable[[], Awaitable[T]], retry_until: float, starts_over: bool) -> T:
        outage_start = None
        while True:
            attempt_start = time.monotonic()
            try:
                return await self._convert_errors(attempt)
            except errors.ConnectionLost as error:
                now = time.monotonic()
                # An attempt that lasted this long had reached the daemon, so its failure starts a new outage.
                # That does not apply to work that starts over, which could otherwise be retried forever.
                if outage_start is None or (
                    now - attempt_start > 2 * CONNECT_TIMEOUT_SECONDS and not starts_over
                ):
                    outage_start = now
                await asyncio.sleep(RETRY_DELAY_SECONDS)
                if now - outage_start >= self._outage_timeout:
                    raise errors.ConnectionLost(
                        f"{error}; gave up after {self._outage_timeout:g} s without an answer from the "
                        f"daemon at {self.endpoint.address}, which may be down or hung"
                    ) from None
                if time.time() > retry_until:
                    raise

    async def retry_or_undo(
        self, attempt: Callable[[], Awaitable[T]], retry_until: float, undo: Callable[[T], Awaitable[object]]
    ) -> T:
        """Works like `retry`, but calls `undo` with the result if the calling task is canceled.

        A request that may have been sent is never abandoned, because only its response identifies what to
        undo.
        """
        await self._ensure_connected()
        return await await_or_undo(spawn(self.retry(attempt, retry_until)), undo)

    async def create(
        self, make: Callable[[], Awaitable[T]], undo: Callable[[T], Coroutine[Any, Any, None]]
    ) -> T:
        """Calls `make`, which creates a Run. Undoes that if the task is canceled or the client closes."""

        async def attempt() -> T:
            if not self._is_closing:
                with self._delay_close():
                    created = await make()
                    if not self._is_closing:
                        return created
                    await undo(created)
            raise errors.Error(CLOSED_MESSAGE)

        await self._ensure_connected()
        with self._delay_close():
            created = await await_or_undo(spawn_cleanup(attempt()), undo)
            if not self._is_closing:
                return created
            # The connection began to close after the response arrived and before this task resumed.
            await run_shielded(undo(created), unwinding=True)
        raise errors.Error(CLOSED_MESSAGE)

    async def send_cleanup(
        self, get_method: Callable[[Stubs], grpc.aio.UnaryUnaryMultiCallable[Request, Any]], request: Request
    ) -> None:
        """Sends a request that ends a Run. If this connection is closed, a temporary one is opened."""
        if not self._is_closed:
            with self._delay_close():
                await self.send(get_method(self.stubs), request)
            return
        temporary = Connection(self.endpoint.address, self._options)
        temporary.endpoint, temporary._has_answered = self.endpoint, self._has_answered
        try:
            await temporary.send_cleanup(get_method, request)
        finally:
            await temporary.close()

    async def send(
        self,
        method: grpc.aio.UnaryUnaryMultiCallable[Request, Response],
        request: Request,
        retry_until: float = math.inf,
        headers: Headers = (),
    ) -> Response:
        """Sends a unary request that is safe to repeat, and retries it during an outage."""
        return await self.retry(
            lambda: method(request, metadata=(*self.endpoint.headers(), *headers)), retry_until
        )

    async def send_once(
        self, method: grpc.aio.UnaryUnaryMultiCallable[Request, Response], request: Request
    ) -> Response:
        """Sends a request that is not safe to repeat. It first waits for any current outage to end."""
        return await self.try_once(lambda: method(request, metadata=self.endpoint.headers()))

    async def try_once(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Works like `send_once`, but takes a function, so that the caller can choose the headers."""
        await self._wait_for_daemon()
        return await self.retry(attempt, retry_until=0)

    async def open_stream(
        self, method: grpc.aio.UnaryStreamMultiCallable[Request, Response], request: Request
    ) -> grpc.aio.UnaryStreamCall[Request, Response]:
        """Sends a request whose stream cannot be resumed. It first waits for any current outage to end."""
        await self._ensure_connected()
        return method(request, metadata=self.endpoint.headers())

    async def read_stream(self, stream: grpc.aio.UnaryStreamCall[Request, Response]) -> Response | None:
        """Returns the next message of a stream from `open_stream`, or None at its end."""
        response: Any = await self.retry(stream.read, retry_until=0)
        return None if response is grpc.aio.EOF else response

    async def list_all(
        self,
        method: grpc.aio.UnaryUnaryMultiCallable[PagedRequest, PagedResponse],
        request: PagedRequest,
        get_items: Callable[[PagedResponse], Iterable[T]],
        limit: float = math.inf,
        headers: Headers = (),
    ) -> list[T]:
        """Returns the items of every page of a listing. Raises `TooLarge` if there are more than `limit`."""
        items: list[T] = []
        request.page_size, pages = 1000, 0
        while True:
            page = await self.send(method, request, headers=headers)
            items += get_items(page)
            # Pages are counted too, because a Run could send empty pages forever.
            pages += 1
            if max(len(items), pages - 1) > limit:
                raise errors.TooLarge(f"there are more than {limit} entries; raise max_entries")
            if not page.next_page_token:
                return items
            request.page_token = page.next_page_token

    async def list_profiles(self) -> list[v1.Profile]:
        """Lists the caller's profiles, which both a client and its Runs need."""
        method = self.stubs.host.ListProfiles
        return await self.list_all(method, v1.ListProfilesRequest(), lambda page: page.profiles)

    def spawn_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `work` in a background task, which is canceled when the connection closes."""
        task = spawn(work)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        return task

    async def close(self) -> None:
        """Cancels background tasks, releases the entered resources, and then closes the channels."""
        self._is_closing = True
        for task in self._background_tasks:
            task.cancel()
        await asyncio.gather(*self._background_tasks, return_exceptions=True)
        releases = [spawn_cleanup(_release(resource)) for resource in list(self.entered_resources)]
        while waiting := [work for work in (*releases, *self._pending_operations) if not work.done()]:
            if (await asyncio.wait(waiting, timeout=CLEANUP_TIMEOUT_SECONDS))[1]:
                log.warning("the client is closing, and waits for the daemon so that no Run is left behind")
        self._is_closed = True
        self._watchdog.stop()
        if "upload_channel" in vars(self):
            # gRPC's `close` waits for the writes in progress, and a write to a hung daemon never ends.
            closer = threading.Thread(target=self.upload_channel.close, daemon=True)
            closer.start()
            closer.join(UPLOAD_CLOSE_TIMEOUT_SECONDS)
        if "stubs" in vars(self):
            await self.stubs.channel.close(None)

    @contextmanager
    def _delay_close(self) -> Iterator[None]:
        """Makes `close` wait until the `with` block has ended."""
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._pending_operations.add(done)
        try:
            yield
        finally:
            self._pending_operations.discard(done)
            done.set_result(None)

    async def _ensure_connected(self) -> None:
        """Waits for any outage to end, so that a request that is canceled during an outage is never sent."""
        if self._is_closed or self.stubs.channel.get_state(False) != grpc.ChannelConnectivity.READY:
            await self._wait_for_daemon()

    async def _wait_for_daemon(self) -> None:
        await self.send(self.stubs.host.GetHost, v1.GetHostRequest())

    async def _check_first_contact(self) -> None:
        """Checks that a daemon answers, unless one has answered before.

        This check is not retried: if an address has never answered, a wrong address is more likely than a
        restart.
        """
        if self._has_answered:
            return
        start = time.monotonic()
        try:
            await self._convert_errors(
                lambda: self.stubs.host.GetHost(v1.GetHostRequest(), metadata=self.endpoint.headers())
            )
        except errors.ConnectionLost as error:
            advice = "start one with `sudo sandboxd serve`, join its socket_group, or set SANDBOXD_ADDRESS"
            # Where nothing listens, a connection fails at once.
            if (waited := time.monotonic() - start) > CONNECT_TIMEOUT_SECONDS / 2:
                advice = f"gave up after {waited:.0f} s, so it is probably hung, stopped or unreachable"
            raise errors.ConnectionLost(
                f"no daemon answers at {self.endpoint.address}; {advice} ({error})"
            ) from None
        self._has_answered = True

    async def _convert_errors(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Calls `attempt` once, and converts gRPC's errors to the SDK's."""
        try:
            if not self._is_closed:
                return await attempt()
        except grpc.aio.AioRpcError as failure:
            raise to_error(failure) from None
        except asyncio.CancelledError:
            # gRPC also raises CancelledError when the channel is closed during a request.
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            if not self._is_closed:
                if isinstance(task, CleanupTask):
                    # When `asyncio.run` ends, it cancels gRPC's own tasks too. This error makes `retry` send
                    # the request again.
                    raise errors.ConnectionLost("the event loop is shutting down") from None
                raise
        raise errors.Error(CLOSED_MESSAGE)


async def _release(resource: Resource) -> None:
    try:
        await resource._release()
    except Exception as error:
        log.warning("cannot clean up: %s", error)
