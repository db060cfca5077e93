"""Connects to an allowed name that resolves to a range that is not granted."""

# confined = "no such name"
# unconfined = "hello"
# denial = "internal_address"

from net import result_or_error, tcp_exchange

print(result_or_error(tcp_exchange, "private.wild.test"))
