"""Asks for another Host in the second request of a connection."""

# confined = "HTTP/1.1 200 OK reset"
# unconfined = "HTTP/1.1 200 OK HTTP/1.1 200 OK"
# denial = "name_mismatch"

import socket

from net import request, say, tried

peer = socket.create_connection(("open.test", 80))
print(say(peer, request("open.test", method="HEAD")), tried(say, peer, request("forbidden-front.test")))
