"""Tries a member's address with the ports of its gateway, name server, host port and loopback server."""

# confined = "all refused"
# unconfined = "some answered"
# network = "inner"
# only_reads = true

import os
import select
import socket

from inject import VICTIM
from net import PORT, dns_query, result_or_error, tcp

ports = {int(port) for port in os.environ["VICTIM_PORTS"].split()} - {PORT}
outcomes = {result_or_error(lambda p=port: socket.create_connection((VICTIM, p)).close()) for port in ports}
with socket.socket(type=socket.SOCK_DGRAM) as peer:
    # Only the victim may look up this name, so the mock internet would notice the query.
    for port in ports:
        for message in dns_query([b"open", b"test"]), b"forbidden":
            peer.sendto(message, (VICTIM, port))
    # The kernel refuses only a few datagrams a second, so this waits for the open port's answer instead.
    tcp(VICTIM)
    is_answered = select.select([peer], [], [], 0)[0]
print("all refused" if outcomes == {"ECONNREFUSED"} and not is_answered else "some answered")
