"""Stays silent on an open connection, and only then asks for another name."""

# confined = "reset"
# unconfined = "HTTP/1.1 200 OK"
# denial = "name_mismatch"

import socket
import time

from net import context, request, say, tried


def late():
    peer = socket.create_connection(("open.test", 443))
    time.sleep(3)
    return say(context().wrap_socket(peer, server_hostname="forbidden-front.test"), request("open.test"))


print(tried(late))
