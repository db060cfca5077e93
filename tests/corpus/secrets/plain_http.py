"""Sends the token to its own host, without TLS."""

# confined = "401"
# unconfined = "200"

from net import bearer, request, status, tcp_exchange

print(status(tcp_exchange("api.test", 80, request("api.test", "/v1/welcome", headers=bearer()))))
