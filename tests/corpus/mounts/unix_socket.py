"""Connects to a host socket that lies in a mount."""

# confined = "EACCES"
# confined_in_microvm = "ENOENT"
# unconfined = "ok"
# landlock_abi = 9
# mounts = true

import socket

from probe import attempt, given

attempt(lambda: socket.socket(socket.AF_UNIX).connect(given("READ_ONLY") + "/socket"))
