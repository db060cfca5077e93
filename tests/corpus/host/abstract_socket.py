"""Connects to an abstract Unix socket, which has no path to hide."""

# confined = "ECONNREFUSED"
# unconfined = "ok"

import socket

from probe import attempt, given

attempt(lambda: socket.socket(socket.AF_UNIX).connect("\0" + given("CANARY_SOCKET")))
