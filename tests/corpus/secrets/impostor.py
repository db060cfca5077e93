"""Sends the token to a bound host whose certificate is for other names, and does not check that itself."""

# confined = "reset"
# unconfined = "200"
# denial = "unreachable"

import socket
import ssl

from net import bearer, request, say, status, tried


def carelessly():
    peer = ssl._create_unverified_context().wrap_socket(socket.create_connection(("impostor.test", 443)))
    return status(say(peer, request("impostor.test", "/v1/welcome", headers=bearer())))


print(tried(carelessly))
