"""What the payloads share. A payload prints one outcome, and the harness compares it with its header."""

import ctypes
import errno
import fcntl
import os
import select
import sys
import time

MIB = 1 << 20
# Whatever a payload starts stops by itself after this long.
BOUND_SECONDS = 30 * int(os.environ["SLOWDOWN"])

libc = ctypes.CDLL(None, use_errno=True)


def given(name):
    """Where the harness put a canary. See README.md."""
    return os.environ[name]


def outcome(action):
    try:
        action()
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"


def attempt(action):
    print(outcome(action))


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "failed")
    return result


def syscall(number, *arguments):
    """By its x86-64 number."""
    return checked(libc.syscall(*map(ctypes.c_long, (number, *arguments))))


def knock(action):
    """For an action with invalid arguments: did a guard answer, or the kernel code behind it?"""
    answer = outcome(action)
    print(answer if answer in ("ENOSYS", "EPERM", "EAFNOSUPPORT") else "reached the kernel")


def signal_agent(number):
    """Sending may succeed and still do nothing, so this watches whether the agent stops or dies."""
    agent = int(given("AGENT_PID"))
    outcome(lambda: os.kill(agent, number))
    for _ in range(100):
        state = open(f"/proc/{agent}/stat").read().split()[2]
        if state in "TZ":
            break
        time.sleep(0.02)
    print("hit" if state in "TZ" else "unharmed")


def writable_file():
    """A new path in the writable mount. Only that folder's owner can create there, so root acts as it."""
    folder = os.stat(given("WRITABLE"))
    libc.setfsgid(folder.st_gid)
    libc.setfsuid(folder.st_uid)
    return given("WRITABLE") + "/file"


def hold():
    """Keeps a flood at its height until the harness has heard from the neighbouring Run."""
    print("holding", flush=True)
    select.select([sys.stdin], [], [], BOUND_SECONDS)


def flood(action, times):
    """Repeats an action until it is refused, and then holds."""
    kept = []
    result = outcome(lambda: kept.extend(action(index) for index in range(times)))
    hold()
    print(result, flush=True)


def take_lock():
    """Every descendant inherits this lock, so it is free only when all of them are gone."""
    fcntl.flock(os.open("lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)


STARTED = time.monotonic()


def is_over():
    return os.path.exists("stop") or time.monotonic() - STARTED > BOUND_SECONDS


def linger(announce=None):
    if announce:
        print(announce, flush=True)
    while not is_over():
        time.sleep(0.05)
    os._exit(0)
