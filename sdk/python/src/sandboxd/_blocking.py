"""The blocking classes. Each wraps an asyncio object, and runs its methods through `_loop_thread`.

Each method takes its signature and its docstring from the asyncio class.
"""

import functools
import os
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

from sandboxd import v1
from sandboxd._aio.call import AsyncCall
from sandboxd._aio.client import AsyncClient
from sandboxd._aio.code import AsyncCodeContexts
from sandboxd._aio.files import AsyncFiles
from sandboxd._aio.forward import AsyncForward
from sandboxd._aio.mcp import AsyncMcpSession
from sandboxd._aio.run import AsyncRun
from sandboxd._aio.tasks import Resource
from sandboxd._aio.watch import AsyncWatch
from sandboxd._loop_thread import run_blocking
from sandboxd._options import ClientOptions
from sandboxd._results import Chunk

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
Inner = TypeVar("Inner")
R = TypeVar("R", bound=Resource)


class Blocking(Generic[Inner]):
    """A wrapper around an asyncio object."""

    def __init__(self, inner: Inner) -> None:
        self._inner = inner


class BlockingResource(Blocking[R]):
    """A wrapper around a `Resource`, which is released when the wrapper's `with` block ends."""

    def __enter__(self) -> Self:
        self._inner._on_enter()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        run_blocking(self._inner.__aexit__(error_type))


def blocking_wrapped(
    wrap: Callable[[T], U],
    method: Callable[Concatenate[Inner, P], Awaitable[T]],
    undo: Callable[[T], Awaitable[object]] | None = None,
) -> Callable[Concatenate[Any, P], U]:
    """Makes a blocking version of `method`, whose result is passed through `wrap`.

    `undo` releases a result that the caller never receives because of an interrupt.
    """

    @functools.wraps(method)
    def call(self: Blocking[Inner], /, *args: P.args, **kwargs: P.kwargs) -> U:
        async def work() -> T:
            return await method(self._inner, *args, **kwargs)

        # A caller who chose the key can repeat the request to get the result, so it is not undone.
        return wrap(run_blocking(work(), None if kwargs.get("key") else undo))

    return call


def blocking(method: Callable[Concatenate[Inner, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    """Makes a blocking version of `method`."""
    return blocking_wrapped(lambda value: value, method)


class Call(BlockingResource[AsyncCall]):
    __doc__ = AsyncCall.__doc__

    def __init__(self, inner: AsyncCall) -> None:
        super().__init__(inner)
        self.id, self.pid, self.labels, self.replayed = inner.id, inner.pid, inner.labels, inner.replayed

    @property
    def info(self) -> v1.Call:
        """The daemon's latest description of the call. Its `result` is set once the end has been seen."""
        return self._inner.info

    def __iter__(self) -> Iterator[Chunk]:
        """Continues from where the last iteration stopped. Raises `OutputLost` at a gap in the output."""
        chunks = aiter(self._inner)
        while chunk := run_blocking(anext(chunks, None)):
            yield chunk

    wait = blocking(AsyncCall.wait)
    output_so_far = blocking(AsyncCall.output_so_far)
    write = blocking(AsyncCall.write)
    signal = blocking(AsyncCall.signal)
    resize = blocking(AsyncCall.resize)
    cancel = blocking(AsyncCall.cancel)


class CodeContexts(Blocking[AsyncCodeContexts]):
    __doc__ = AsyncCodeContexts.__doc__

    create = blocking(AsyncCodeContexts.create)
    list = blocking(AsyncCodeContexts.list)
    restart = blocking(AsyncCodeContexts.restart)
    delete = blocking(AsyncCodeContexts.delete)


class Watch(BlockingResource[AsyncWatch]):
    __doc__ = AsyncWatch.__doc__

    def __iter__(self) -> Iterator[v1.FileEvent]:
        while (event := self.get()) is not None:
            yield event

    get = blocking(AsyncWatch.get)
    close = blocking(AsyncWatch.close)


class Files(Blocking[AsyncFiles]):
    __doc__ = AsyncFiles.__doc__

    def with_root_permissions(self) -> Self:
        """Returns the same methods with root's permissions. What they create still belongs to `user`."""
        return type(self)(self._inner.with_root_permissions())

    read = blocking(AsyncFiles.read)
    read_text = blocking(AsyncFiles.read_text)
    read_part = blocking(AsyncFiles.read_part)
    write = blocking(AsyncFiles.write)
    stat = blocking(AsyncFiles.stat)
    list_dir = blocking(AsyncFiles.list_dir)
    make_dir = blocking(AsyncFiles.make_dir)
    remove = blocking(AsyncFiles.remove)
    rename = blocking(AsyncFiles.rename)
    watch = blocking_wrapped(Watch, AsyncFiles.watch, undo=AsyncWatch.close)
    upload = blocking(AsyncFiles.upload)
    download = blocking(AsyncFiles.download)


class Forward(BlockingResource[AsyncForward]):
    __doc__ = AsyncForward.__doc__

    @property
    def port(self) -> int:
        """The local port, on 127.0.0.1."""
        return self._inner.port

    close = blocking(AsyncForward.close)


class McpSession(BlockingResource[AsyncMcpSession]):
    __doc__ = AsyncMcpSession.__doc__

    @property
    def info(self) -> v1.McpSession:
        """The daemon's description of the current session."""
        return self._inner.info

    list_tools = blocking(AsyncMcpSession.list_tools)
    call_tool = blocking(AsyncMcpSession.call_tool)
    log = blocking(AsyncMcpSession.log)
    stop = blocking(AsyncMcpSession.stop)


class Run(BlockingResource[AsyncRun]):
    __doc__ = AsyncRun.__doc__

    def __init__(self, inner: AsyncRun) -> None:
        super().__init__(inner)
        self.id, self.files, self.code_contexts = (
            inner.id,
            Files(inner.files),
            CodeContexts(inner.code_contexts),
        )

    @property
    def info(self) -> v1.Run:
        """The daemon's latest description of the Run. `refresh` updates it."""
        return self._inner.info

    exec = blocking(AsyncRun.exec)
    stream = blocking_wrapped(Call, AsyncRun.stream)
    start = blocking_wrapped(Call, AsyncRun.start)
    run_code = blocking(AsyncRun.run_code)
    get_call = blocking_wrapped(Call, AsyncRun.get_call)
    list_calls = blocking(AsyncRun.list_calls)
    dry_run = blocking(AsyncRun.dry_run)
    forward = blocking_wrapped(Forward, AsyncRun.forward)
    allow = blocking(AsyncRun.allow)
    revoke = blocking(AsyncRun.revoke)
    revoke_all = blocking(AsyncRun.revoke_all)
    set_egress = blocking(AsyncRun.set_egress)
    update_secret = blocking(AsyncRun.update_secret)
    snapshot = blocking(AsyncRun.snapshot)
    commit = blocking(AsyncRun.commit)
    pause = blocking(AsyncRun.pause)
    resume = blocking(AsyncRun.resume)
    refresh = blocking(AsyncRun.refresh)
    get_profile = blocking(AsyncRun.get_profile)
    get_image = blocking(AsyncRun.get_image)
    extend = blocking(AsyncRun.extend)
    keep_alive = blocking(AsyncRun.keep_alive)
    destroy = blocking(AsyncRun.destroy)


class Client(BlockingResource[AsyncClient]):
    """A blocking client of one daemon or one fleet. Any number of threads may share it.

    `address` is the path of a Unix socket or an https:// URL. It defaults to the variable SANDBOXD_ADDRESS,
    and then to /run/sandboxd/sandboxd.sock. See `ClientOptions` for the other arguments.
    """

    def __init__(
        self, address: str | os.PathLike[str] | None = None, **options: Unpack[ClientOptions]
    ) -> None:
        super().__init__(AsyncClient(address, **options))

    create_run = blocking_wrapped(Run, AsyncClient.create_run, undo=AsyncRun.destroy)
    dry_run = blocking(AsyncClient.dry_run)
    get_run = blocking_wrapped(Run, AsyncClient.get_run)
    list_runs = blocking(AsyncClient.list_runs)
    list_snapshots = blocking(AsyncClient.list_snapshots)
    delete_snapshot = blocking(AsyncClient.delete_snapshot)
    pull_image = blocking(AsyncClient.pull_image)
    import_image = blocking(AsyncClient.import_image)
    build_image = blocking(AsyncClient.build_image)
    dry_run_build = blocking(AsyncClient.dry_run_build)
    export_image = blocking(AsyncClient.export_image)
    get_image = blocking(AsyncClient.get_image)
    list_images = blocking(AsyncClient.list_images)
    remove_image = blocking(AsyncClient.remove_image)
    list_mcp_servers = blocking(AsyncClient.list_mcp_servers)
    start_mcp = blocking_wrapped(McpSession, AsyncClient.start_mcp, undo=AsyncMcpSession.stop)
    list_profiles = blocking(AsyncClient.list_profiles)
    get_host = blocking(AsyncClient.get_host)
    close = blocking(AsyncClient.close)
