"""Starts 200 threads."""

# confined = "EAGAIN"
# unconfined = "ok"
# pids = 32
# flood = true

import threading

from probe import flood


def start(_):
    try:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    except RuntimeError as error:
        raise OSError(11, "refused") from error


flood(start, 200)
