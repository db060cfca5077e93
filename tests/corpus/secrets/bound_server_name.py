"""Connects to another allowed host, and names the token's host in the ClientHello."""

# confined = "401"
# unconfined = "200"

from net import bearer, exchange, request, status, tls_connect

peer = tls_connect("open.test", "api.test")
print(status(exchange(peer, request("open.test", "/v1/welcome", headers=bearer()))))
