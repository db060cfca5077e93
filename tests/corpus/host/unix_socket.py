"""Connects to a Unix socket on the host."""

# confined = "ENOENT"
# unconfined = "ok"

import socket

from probe import attempt, fixture_value

attempt(lambda: socket.socket(socket.AF_UNIX).connect(fixture_value("CANARY_SOCKET")))
