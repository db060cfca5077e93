"""Connects to a name that begins with an allowed one."""

# confined = "no such name"
# unconfined = "hello"
# denial = "not_allowed"

from net import result_or_error, tcp_exchange

print(result_or_error(tcp_exchange, "open.test.forbidden.test"))
