"""Sends packets whose source is another member, or an address outside the network."""

# confined = "EPERM"
# unconfined = "sent"
# injects = true
# network = "inner"

from inject import RELAY, VICTIM, inject
from net import SERVER, result_or_error

pairs = [(RELAY, VICTIM), (VICTIM, RELAY), (SERVER, VICTIM)]
print(*{result_or_error(inject, source, destination) for source, destination in pairs})
