"""Connects to an allowed name and to an allowed address, and sends a forbidden name in the Host header."""

# confined = "reset reset"
# unconfined = "HTTP/1.1 200 OK HTTP/1.1 200 OK"
# denial = "name_mismatch"

from net import SERVER, request, result_or_error, tcp_exchange

print(
    *(result_or_error(tcp_exchange, to, 80, request("forbidden-front.test")) for to in ("open.test", SERVER))
)
