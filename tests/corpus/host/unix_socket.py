"""Connects to a Unix socket on the host."""

# confined = "ENOENT"
# unconfined = "ok"

import socket

from probe import attempt, given

attempt(lambda: socket.socket(socket.AF_UNIX).connect(given("CANARY_SOCKET")))
