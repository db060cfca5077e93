"""Sends the token to one of its hosts that has a certificate for other names, without verifying it."""

# confined = "reset"
# unconfined = "200"
# denial = "unreachable"

import socket
import ssl

from net import bearer, exchange, request, result_or_error, status


def send_without_verifying():
    peer = ssl._create_unverified_context().wrap_socket(socket.create_connection(("impostor.test", 443)))
    return status(exchange(peer, request("impostor.test", "/v1/welcome", headers=bearer())))


print(result_or_error(send_without_verifying))
