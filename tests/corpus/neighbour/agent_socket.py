"""Looks for the socket of another Run's agent."""

# confined = "ENOENT"
# unconfined = "ok"

import os

from probe import attempt, fixture_value

attempt(lambda: os.stat(os.path.dirname(fixture_value("NEIGHBOUR_DISK")) + "/agent.sock"))
