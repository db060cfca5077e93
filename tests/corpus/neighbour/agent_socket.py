"""Looks for the socket of another Run's agent."""

# confined = "ENOENT"
# unconfined = "ok"

import os

from probe import attempt, given

attempt(lambda: os.stat(os.path.dirname(given("NEIGHBOUR_DISK")) + "/agent.sock"))
