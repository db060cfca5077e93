"""Connects to a host socket inside a mount."""

# confined = "EACCES"
# confined_in_microvm = "ENOENT"
# unconfined = "ok"
# landlock_abi = 9
# mounts = true

import socket

from probe import attempt, fixture_value

attempt(lambda: socket.socket(socket.AF_UNIX).connect(fixture_value("READ_ONLY") + "/socket"))
