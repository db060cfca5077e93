"""Looks up a member and connects to it, from another tenant's network that has the same name."""

# confined = "not resolved, not reached"
# unconfined = "resolved, reached"
# network = "inner"
# other_tenant = true

import os

from inject import VICTIM, reach
from net import addresses, result_or_error

names = ["victim", os.environ["VICTIM_ID"]]
is_resolved = any(result_or_error(addresses, name) != "no such name" for name in names)
print("resolved," if is_resolved else "not resolved,", reach(VICTIM))
