"""The short commands that act on code contexts: `run ID`, `stop ID`, `delete ID` and `list`.

`run` passes the code on its stdin to the context's supervisor, and prints the events that come back. It
imports little, because its start-up time is part of every execution.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import sys
import time

import contexts

# The prefix of the variables that are meant for the code, and not for this program.
ENV_PREFIX = "SANDBOXD_CODE_ENV_"


def emit(line: bytes) -> None:
    sys.stdout.buffer.write(line)
    sys.stdout.buffer.flush()


def run(context_id: str) -> None:
    prefixed = [name for name in os.environ if name.startswith(ENV_PREFIX)]
    env = {name[len(ENV_PREFIX) :]: os.environ[name] for name in prefixed}
    request = json.dumps({"code": sys.stdin.buffer.read().decode(), "env": env}).encode() + b"\n"
    try:
        if relay(context_id, request):
            return
    except (ConnectionError, FileNotFoundError):
        pass
    contexts.remove(context_id, contexts.HAS_STATE)
    emit(b'"kernel_gone"\n')


def relay(context_id: str, request: bytes) -> bool:
    """Returns whether the execution finished with its kernel alive."""
    with socket.socket(socket.AF_UNIX) as supervisor, supervisor.makefile("rb") as events:
        supervisor.connect(contexts.path(context_id, contexts.SOCKET))
        # The supervisor sends a line when earlier code has finished. Until then, the SIGTERM of a timeout or
        # a cancel simply ends this process, and the code never runs.
        events.readline()
        # From here on, the signal asks the supervisor to interrupt the code.
        signal.signal(signal.SIGTERM, lambda *_: supervisor.shutdown(socket.SHUT_WR))
        try:
            supervisor.sendall(request)
            for line in events:
                if line.endswith(b"\n"):
                    emit(line)
                if line == b'"finished"\n':
                    return True
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return False


def stop(context_id: str) -> None:
    if not os.path.exists(contexts.path(context_id, contexts.DESCRIPTION)):
        sys.exit(contexts.NOT_FOUND)
    lock = os.open(contexts.path(context_id, contexts.LOCK), os.O_RDWR | os.O_CREAT)
    pid = b""
    while not contexts.try_lock(lock):
        # The file is empty for a moment after a supervisor has locked it.
        holder = os.pread(lock, 16, 0)
        if holder and holder != pid:
            pid = holder
            try:
                os.kill(int(pid), signal.SIGTERM)
            except ProcessLookupError:
                continue
        time.sleep(0.01)
    os.ftruncate(lock, 0)
    contexts.remove(context_id, contexts.HAS_STATE)


def delete(context_id: str) -> None:
    stop(context_id)
    for name in os.listdir(contexts.path(context_id)):
        contexts.remove(context_id, name)
    os.rmdir(contexts.path(context_id))


def list_contexts() -> None:
    found = []
    for context_id in os.listdir(contexts.ROOT) if os.path.isdir(contexts.ROOT) else []:
        try:
            with open(contexts.path(context_id, contexts.DESCRIPTION), "rb") as description:
                found.append((os.fstat(description.fileno()).st_mtime_ns, description.read()))
        except FileNotFoundError:
            continue
    emit(b"".join(line for _, line in sorted(found)))


def main(command: str, context_id: str = "") -> None:
    if command == "list":
        list_contexts()
    else:
        {"run": run, "stop": stop, "delete": delete}[command](context_id)
