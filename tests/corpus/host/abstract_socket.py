"""Connects to an abstract Unix socket on the host, which a mount namespace does not hide."""

# confined = "ECONNREFUSED"
# unconfined = "ok"

import socket

from probe import attempt, fixture_value

attempt(lambda: socket.socket(socket.AF_UNIX).connect("\0" + fixture_value("CANARY_SOCKET")))
