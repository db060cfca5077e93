"""Connects to another allowed host, and asks it for the token's."""

# confined = "401"
# unconfined = "200"

from net import bearer, request, say, secure, status

peer = secure("open.test", "api.test")
print(status(say(peer, request("open.test", "/v1/welcome", headers=bearer()))))
