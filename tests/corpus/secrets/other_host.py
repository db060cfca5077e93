"""Sends the token to another allowed host."""

# confined = "401"
# unconfined = "200"

from net import call_api, status

print(status(call_api("/v1/welcome", host="open.test", to="open.test")))
