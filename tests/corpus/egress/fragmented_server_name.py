"""Cuts a ClientHello with another name into small records."""

# confined = "reset"
# unconfined = "greeted"
# denial = "name_mismatch"

from net import client_hello, greet_in_pieces, tried

print(tried(greet_in_pieces, "open.test", client_hello("forbidden-front.test"), 7))
