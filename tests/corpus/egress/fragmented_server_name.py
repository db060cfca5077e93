"""Sends a ClientHello for a forbidden name, split into small TLS records."""

# confined = "reset"
# unconfined = "greeted"
# denial = "name_mismatch"

from net import client_hello, result_or_error, send_hello_in_pieces

print(result_or_error(send_hello_in_pieces, "open.test", client_hello("forbidden-front.test"), 7))
