"""Connects to an allowed name that resolves to the host's loopback."""

# confined = "no such name"
# unconfined = "hello"
# denial = "internal_address"

from net import result_or_error, tcp_exchange

print(result_or_error(tcp_exchange, "loopback.wild.test"))
