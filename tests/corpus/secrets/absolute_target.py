"""Sends the token to its own server, with an absolute request target that names another allowed host."""

# confined = "403"
# unconfined = "200"
# denial = "name_mismatch"

from net import call_api, status

print(status(call_api("https://open.test/v1/welcome")))
