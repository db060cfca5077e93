"""Runs a command as if the kernel had another Landlock, for hosts.rs. It needs root.

    fake_landlock.py KERNEL COMMAND...

A seccomp listener answers the command's calls of landlock_create_ruleset. KERNEL is one of these:

    missing          Landlock is not compiled in.
    off              Landlock is not enabled at boot.
    abi-1            Landlock has its first ABI, as on Linux 5.15.
    no-signal-scope  Landlock reports ABI 6, but refuses the signal scope that belongs to it.
"""

import ctypes
import errno
import fcntl
import os
import struct
import subprocess
import sys
import threading

SECCOMP = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
CREATE_RULESET, ASK_FOR_VERSION, SIGNAL_SCOPE = 444, 1, 2
RECEIVE, SEND, LET_THROUGH = 0xC0502100, 0xC0182101, 1

libc = ctypes.CDLL(None)
kernel = sys.argv[1]
real_abi = libc.syscall(CREATE_RULESET, None, None, ASK_FOR_VERSION)


def listen() -> int:
    """Installs a filter that reports each landlock_create_ruleset, and returns its listener."""
    load, if_equal, leave, notify, allow = 0x20, 0x15, 0x06, 0x7FC00000, 0x7FFF0000
    steps = [(load, 0, 0, 0), (if_equal, 0, 1, CREATE_RULESET), (leave, 0, 0, notify), (leave, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    set_filter, with_listener = 1, 8
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    listener: int = libc.syscall(SECCOMP, set_filter, with_listener, program)
    assert listener >= 0
    return listener


def decide(pid: int, attributes: int, flags: int) -> tuple[int, int, int]:
    """Returns the result, the negated errno and the flags with which to answer one call."""
    if kernel in ("missing", "off"):
        return 0, -(errno.ENOSYS if kernel == "missing" else errno.EOPNOTSUPP), 0
    if flags == ASK_FOR_VERSION:
        return min(real_abi, 1 if kernel == "abi-1" else 6), 0, 0
    if attributes:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            _files, _network, scopes = struct.unpack("QQQ", os.pread(memory.fileno(), 24, attributes))
        if scopes & SIGNAL_SCOPE:
            return 0, -errno.EINVAL, 0
    return 0, 0, LET_THROUGH


def serve(listener: int) -> None:
    while True:
        call = fcntl.ioctl(listener, RECEIVE, bytes(80))
        cookie, pid, attributes, _size, flags = struct.unpack_from("QI20xQQI", call)
        fcntl.ioctl(listener, SEND, struct.pack("QqiI", cookie, *decide(pid, attributes, flags)))


threading.Thread(target=serve, args=[listen()], daemon=True).start()
sys.exit(subprocess.run(sys.argv[2:]).returncode)
