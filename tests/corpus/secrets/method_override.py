"""Tries to override the HTTP method with a header, and then with a query parameter."""

# confined = "403 403"
# unconfined = "200 200"
# denial = "secret_refused"

from net import call_api, status

in_header = call_api("/v1/welcome", headers="X_HTTP_Method_Override: DELETE\r\n")
print(status(in_header), status(call_api("/v1/welcome?%5fmethod=DELETE")))
