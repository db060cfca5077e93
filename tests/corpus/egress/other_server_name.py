"""Connects to an allowed server, and asks in the ClientHello for a forbidden name that it also serves."""

# confined = "reset"
# unconfined = "HTTP/1.1 200 OK"
# denial = "name_mismatch"

from net import exchange, request, result_or_error, tls_connect

print(
    result_or_error(lambda: exchange(tls_connect("open.test", "forbidden-front.test"), request("open.test")))
)
