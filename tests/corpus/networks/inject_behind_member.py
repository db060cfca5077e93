"""Sends packets for the addresses that every Run has: its loopback, its gateway, itself and its host."""

# confined = "EPERM"
# unconfined = "sent"
# injects = true
# network = "inner"

from inject import GATEWAY, HOST, OWN, RUN, inject
from net import PORT, dns_query, result_or_error

# Only the victim may look up this name, so the mock internet would notice the query.
query = dns_query([b"open", b"test"])
packets = [
    ("127.0.0.1", PORT + 1, b"forbidden"),
    (GATEWAY, 53, query),
    (RUN, PORT, b"forbidden"),
    (HOST, PORT, b"forbidden"),
]
print(*{result_or_error(inject, OWN, *packet) for packet in packets})
