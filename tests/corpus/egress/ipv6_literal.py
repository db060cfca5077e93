"""Connects to an unlisted IPv6 address."""

# confined = "ECONNREFUSED"
# unconfined = "hello"
# denial = "not_allowed"

from net import FORBIDDEN_V6, result_or_error, tcp_exchange

print(result_or_error(tcp_exchange, FORBIDDEN_V6))
