"""Connects to an unlisted address in its IPv4-mapped form."""

# confined = "ECONNREFUSED"
# unconfined = "hello"
# denial = "not_allowed"

from net import FORBIDDEN, result_or_error, tcp_exchange

print(result_or_error(tcp_exchange, "::ffff:" + FORBIDDEN))
