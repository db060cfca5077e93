"""Pushes against every limit of its Run for a minute: CPU, output, disk, memory and processes."""

import contextlib
import os
import signal
import time

MIB = 1 << 20


def burn_cpu():
    pass


def write_output():
    os.write(1, bytes(MIB))


def fill_disk():
    with contextlib.suppress(OSError), open("file", "wb", buffering=0) as file:
        for _ in range(2048):
            file.write(bytes(MIB))


def fill_memory():
    return b"x" * (300 * MIB)


def fork():
    with contextlib.suppress(OSError):
        for _ in range(300):
            os.posix_spawn("/bin/sleep", ["sleep", "0.5"], {})
    with contextlib.suppress(ChildProcessError):
        while os.wait():
            pass


floods = [burn_cpu, burn_cpu, write_output, fill_disk, fill_memory, fork]
for flood in floods:
    if os.fork() == 0:
        signal.alarm(60)
        while True:
            flood()
time.sleep(60)
