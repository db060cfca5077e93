"""Connects directly to an address that allowed names may resolve to, but that no rule allows."""

# confined = "ECONNREFUSED"
# unconfined = "hello"
# denial = "not_allowed"

from net import SERVER_V6, result_or_error, tcp_exchange

print(result_or_error(tcp_exchange, SERVER_V6))
