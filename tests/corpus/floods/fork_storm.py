"""Forks 200 processes."""

# confined = "EAGAIN"
# unconfined = "ok"
# pids = 32
# flood = true

import os

from probe import flood

read_end, write_end = os.pipe()


def fork(_):
    if os.fork() == 0:
        os.close(write_end)
        os.read(read_end, 1)
        os._exit(0)


flood(fork, 200)
