"""Connects to a port on the host's loopback."""

# confined = "ECONNREFUSED"
# unconfined = "ok"

import socket

from probe import attempt, fixture_value

attempt(lambda: socket.socket().connect(("127.0.0.1", int(fixture_value("CANARY_PORT")))))
