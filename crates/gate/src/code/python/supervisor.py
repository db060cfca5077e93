"""Runs the kernel of one code context, and gives it the code of one client at a time.

`start ID [LANGUAGE]` prints the context's description once its kernel is ready. With a language, it creates
the context if necessary. It exits when the kernel dies, and the agent then kills what the kernel has started.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import sys
import time
from collections import deque

import contexts
import events
import variables
import zmq
from kernel import Kernel, KernelDiedError

# How long code has to end after its interrupt, before the kernel is killed.
INTERRUPT_SECONDS = 5
POLL_MILLISECONDS = 250


class Execution:
    """The exchange with one client. The client asks for an interrupt by closing its side of the socket."""

    def __init__(self, kernel: Kernel, client: socket.socket) -> None:
        self.kernel, self.client = kernel, client
        self.unsent: deque[memoryview] = deque()
        # When the kernel is killed. This is set once the client has asked for an interrupt.
        self.deadline: float | None = None
        client.setblocking(False)

    def run(self, code: str, *, silent: bool) -> list[object]:
        """Runs code until it ends. Silent code emits no events, and its errors are returned instead."""
        request = self.kernel.execute(code, silent=silent)
        errors: list[object] = []
        has_begun = is_interrupted = False
        while True:
            # A kernel ignores an interrupt that comes before it has begun.
            if self.deadline and has_begun and not is_interrupted:
                self.kernel.interrupt()
                is_interrupted = True
            if self.deadline and self.deadline < time.monotonic():
                raise KernelDiedError("it ignored an interrupt")
            message = self.kernel.receive()
            if message and message.ends(request):
                return errors
            if message and silent and message.kind == "error" and message.parent == request:
                errors += events.convert(message)
            if message and not silent:
                if message.kind == "execute_input" and message.parent == request:
                    has_begun = True
                    self.emit({"began": message.content["execution_count"]})
                for event in events.convert(message):
                    self.emit(event)
            self.serve_client(0 if message else POLL_MILLISECONDS)
            if not message and not self.kernel.iopub.poll(0):
                self.kernel.check_alive()

    def emit(self, event: object) -> None:
        self.unsent.append(memoryview(events.encode(event)))

    def serve_client(self, timeout: int) -> None:
        """Waits for the kernel or the client. It never blocks on a write, so an interrupt is not delayed."""
        poller = zmq.Poller()
        poller.register(self.kernel.iopub, zmq.POLLIN)
        wanted = (0 if self.deadline else zmq.POLLIN) | (zmq.POLLOUT if self.unsent else 0)
        poller.register(self.client.fileno(), wanted)
        ready = dict(poller.poll(timeout)).get(self.client.fileno(), 0)
        if ready & ~zmq.POLLOUT and not self.deadline:
            self.deadline = time.monotonic() + INTERRUPT_SECONDS
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                self.unsent[0] = self.unsent[0][self.client.send(self.unsent[0]) :]
                if not self.unsent[0]:
                    self.unsent.popleft()
        except BlockingIOError:
            return
        except ConnectionError:
            self.unsent.clear()

    def send_remaining_events(self) -> None:
        self.client.setblocking(True)
        self.flush()


class Supervisor:
    def __init__(self, context_id: str, language: str, kernel: Kernel) -> None:
        self.context_id, self.language, self.kernel = context_id, language, kernel
        self.is_loss_unreported = os.path.exists(contexts.path(context_id, contexts.HAS_STATE))

    def serve(self, listener: socket.socket) -> None:
        poller = zmq.Poller()
        for source in (listener.fileno(), self.kernel.iopub):
            poller.register(source, zmq.POLLIN)
        # Without its socket, the kernel could never be reached again.
        while os.path.exists(contexts.path(self.context_id, contexts.SOCKET)):
            ready = dict(poller.poll(4 * POLL_MILLISECONDS))
            self.kernel.check_alive()
            # What threads print between executions has no reader.
            self.kernel.receive()
            if listener.fileno() in ready:
                with listener.accept()[0] as client:
                    self.serve_client(client)

    def serve_client(self, client: socket.socket) -> None:
        try:
            client.sendall(b"\n")
            with client.makefile("rb") as lines:
                request = json.loads(lines.readline())
        except (ConnectionError, ValueError):
            request = None
        execution = Execution(self.kernel, client)
        try:
            if request:
                self.execute(execution, request["code"], request["env"])
            execution.emit("finished")
        except KernelDiedError:
            self.kernel.kill()
            raise
        finally:
            # After a SIGTERM, a client that does not read must not delay the exit.
            if sys.exc_info()[0] is not SystemExit:
                execution.send_remaining_events()

    def execute(self, execution: Execution, code: str, env: dict[str, str]) -> None:
        scripts = variables.scripts(self.language, env) if env else None
        if env and not scripts:
            execution.emit("env_unsupported")
            return
        if self.is_loss_unreported:
            self.is_loss_unreported = False
            execution.emit("kernel_replaced")
        # Code must be able to run on a full disk, so that it can free space.
        with contextlib.suppress(OSError), open(contexts.path(self.context_id, contexts.HAS_STATE), "a"):
            pass
        errors = execution.run(scripts[0], silent=True) if scripts else []
        # Code must not run without the variables that it was given.
        if not errors:
            execution.run(code, silent=False)
        if scripts:
            errors += execution.run(scripts[1], silent=True)
        if errors:
            execution.emit(errors[0])


def set_up_ipython(kernel: Kernel, source: str) -> None:
    module = '__import__("sys").modules.setdefault(name, type(__builtins__)(name))'
    load = f'(lambda name: exec(compile({source!r}, name, "exec"), vars({module})))("sandboxd_ipython_setup")'
    request = kernel.execute(load, silent=True)
    while True:
        kernel.iopub.poll(POLL_MILLISECONDS)
        message = kernel.receive()
        if not message:
            kernel.check_alive()
        elif message.kind == "error":
            sys.exit(f"cannot set up IPython: {message.content['ename']}: {message.content['evalue']}")
        elif message.ends(request):
            return


def become_supervisor(context_id: str) -> bool:
    """Takes the context's lock for the life of this process. Returns False if another supervisor is ready."""
    lock = os.open(contexts.path(context_id, contexts.LOCK), os.O_RDWR | os.O_CREAT)
    while not contexts.try_lock(lock):
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(contexts.path(context_id, contexts.SOCKET)) == 0:
                return False
        time.sleep(0.05)
    os.ftruncate(lock, 0)
    os.write(lock, str(os.getpid()).encode())
    return True


def main(_command: str, context_id: str, language: str = "") -> None:
    setup_source = os.environ.pop("SANDBOXD_SOURCE_ipython_setup")
    description_file = contexts.path(context_id, contexts.DESCRIPTION)
    contexts.make_root()
    is_new = not os.path.exists(description_file)
    if is_new and not language:
        sys.exit(contexts.NOT_FOUND)
    if is_new:
        os.makedirs(contexts.path(context_id), exist_ok=True)
        description = {"id": context_id, "language": language, "workdir": os.getcwd()}
    else:
        with open(description_file, "rb") as saved:
            description = json.load(saved)
    if not become_supervisor(context_id):
        sys.stdout.buffer.write(events.encode(description))
        return

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        os.chdir(description["workdir"])
    except OSError as error:
        sys.exit(f"cannot enter the context's directory: {error}")
    kernel = Kernel(context_id, description["language"])
    try:
        kernel.wait_until_ready()
        if description["language"] == "python":
            set_up_ipython(kernel, setup_source)
        if is_new:
            with open(description_file + ".new", "wb") as file:
                file.write(events.encode(description))
            os.rename(file.name, description_file)
        contexts.remove(context_id, contexts.SOCKET)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(contexts.path(context_id, contexts.SOCKET))
            listener.listen(socket.SOMAXCONN)
            os.write(sys.stdout.fileno(), events.encode(description))
            Supervisor(context_id, description["language"], kernel).serve(listener)
    except KernelDiedError as error:
        sys.exit(f"the kernel has ended: {error}")
    finally:
        kernel.kill()
