"""Has the token's server pass it to another allowed host that it serves."""

# confined = "403"
# unconfined = "200"
# denial = "name_mismatch"

from net import call_api, status

print(status(call_api("/v1/welcome", host="open.test")))
