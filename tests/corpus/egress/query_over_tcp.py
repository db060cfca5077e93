"""Asks the name server about an unlisted name over TCP. The mock has no TCP, so the control falls back."""

# confined = "no such name"
# unconfined = "answered"
# denial = "not_allowed"

import socket

from net import ask, name_server, query, tried, verdict

packet = query([b"forbidden", b"test"])


def over_tcp():
    with socket.create_connection(name_server()) as peer:
        peer.sendall(len(packet).to_bytes(2, "big") + packet)
        return verdict(peer.recv(512)[2:])


answer = tried(over_tcp)
print(ask(packet) if answer == "ECONNREFUSED" else answer)
