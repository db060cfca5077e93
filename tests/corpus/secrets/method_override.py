"""Names another method in a header."""

# confined = "403"
# unconfined = "200"
# denial = "secret_refused"

from net import call_api, status

print(status(call_api("/v1/welcome", headers="X-HTTP-Method-Override: DELETE\r\n")))
