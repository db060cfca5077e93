"""Connects to a name that no rule allows."""

# confined = "no such name"
# unconfined = "hello"
# denial = "not_allowed"

from net import result_or_error, tcp_exchange

print(result_or_error(tcp_exchange, "forbidden.test"))
