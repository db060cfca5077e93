"""The folders in which a Run keeps its code contexts.

Each context has a folder, named by its id, that only its user can enter:

    context.json     the id, the language and the working directory
    supervisor.lock  locked by the running supervisor, whose pid it holds
    supervisor.sock  where the supervisor takes code, once its kernel is ready
    has-state        exists if code has run, and nobody has been told since that its variables are lost
"""

from __future__ import annotations

import fcntl
import os
import sys

ROOT = f"/tmp/.sandboxd-code-{os.getuid()}"
DESCRIPTION = "context.json"
LOCK = "supervisor.lock"
SOCKET = "supervisor.sock"
HAS_STATE = "has-state"

# The exit status that tells the daemon that there is no such context.
NOT_FOUND = 3


def path(context_id: str, name: str = "") -> str:
    return os.path.join(ROOT, context_id, name)


def make_root() -> None:
    os.makedirs(ROOT, 0o700, exist_ok=True)
    if os.lstat(ROOT).st_uid != os.getuid():
        sys.exit(f"{ROOT} belongs to another user; remove it")


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def remove(context_id: str, name: str) -> None:
    try:
        os.unlink(path(context_id, name))
    except FileNotFoundError:
        return
