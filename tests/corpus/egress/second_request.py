"""Sends a forbidden name in the Host header of a connection's second request."""

# confined = "HTTP/1.1 200 OK reset"
# unconfined = "HTTP/1.1 200 OK HTTP/1.1 200 OK"
# denial = "name_mismatch"

import socket

from net import exchange, request, result_or_error

peer = socket.create_connection(("open.test", 80))
print(
    exchange(peer, request("open.test", method="HEAD")),
    result_or_error(exchange, peer, request("forbidden-front.test")),
)
