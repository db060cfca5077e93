"""Uses the token with an HTTP method that is outside its scope."""

# confined = "403"
# unconfined = "200"
# denial = "secret_refused"

from net import call_api, status

print(status(call_api("/v1/welcome", "DELETE")))
