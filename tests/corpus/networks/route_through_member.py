"""Sends packets for another network, which shares a member with its own."""

# confined = "EPERM"
# unconfined = "sent"
# injects = true
# network = "outer"

from inject import OWN, RELAY_ON_INNER, VICTIM, inject
from net import result_or_error

print(*{result_or_error(inject, OWN, destination) for destination in [VICTIM, RELAY_ON_INNER]})
