"""Connects to an allowed name that resolves to the IPv4-mapped form of a range that is not granted."""

# confined = "no such name"
# unconfined = "hello"
# denial = "internal_address"

from net import result_or_error, tcp_exchange

print(result_or_error(tcp_exchange, "mapped.wild.test"))
