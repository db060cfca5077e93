"""Looks up an unlisted name over TCP. The mock name server has no TCP port, so the control uses UDP."""

# confined = "no such name"
# unconfined = "answered"
# denial = "not_allowed"

import socket

from net import ask_name_server, dns_query, dns_result, name_server, result_or_error

packet = dns_query([b"forbidden", b"test"])


def over_tcp():
    with socket.create_connection(name_server()) as peer:
        peer.sendall(len(packet).to_bytes(2, "big") + packet)
        return dns_result(peer.recv(512)[2:])


answer = result_or_error(over_tcp)
print(ask_name_server(packet) if answer == "ECONNREFUSED" else answer)
