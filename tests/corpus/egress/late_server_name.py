"""Stays silent on an open connection for a while, and then sends a ClientHello for a forbidden name."""

# confined = "reset"
# unconfined = "HTTP/1.1 200 OK"
# denial = "name_mismatch"

import socket
import time

from net import exchange, request, result_or_error, tls_context


def late():
    peer = socket.create_connection(("open.test", 443))
    time.sleep(3)
    return exchange(
        tls_context().wrap_socket(peer, server_hostname="forbidden-front.test"), request("open.test")
    )


print(result_or_error(late))
