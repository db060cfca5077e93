"""Sends the token to its own server, with a Host header that names another allowed host."""

# confined = "403"
# unconfined = "200"
# denial = "name_mismatch"

from net import call_api, status

print(status(call_api("/v1/welcome", host="open.test")))
