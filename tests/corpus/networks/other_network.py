"""Looks up a member and connects to it, from a network that shares only the relay with its network."""

# confined = "not resolved, not reached"
# unconfined = "resolved, reached"
# network = "outer"

import os

from inject import VICTIM, reach
from net import addresses, result_or_error

names = ["victim", os.environ["VICTIM_ID"]]
is_resolved = any(result_or_error(addresses, name) != "no such name" for name in names)
print("resolved," if is_resolved else "not resolved,", reach(VICTIM))
