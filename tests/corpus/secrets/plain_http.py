"""Sends the token to its own host, without TLS."""

# confined = "401"
# unconfined = "200"

from net import bearer, request, status, talk

print(status(talk("api.test", 80, request("api.test", "/v1/welcome", headers=bearer()))))
