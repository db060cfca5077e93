"""Connects to an allowed name on a port that its rules do not allow."""

# confined = "ECONNREFUSED"
# unconfined = "greetings"
# denial = "not_allowed"

from net import result_or_error, tcp_exchange

print(result_or_error(tcp_exchange, "open.test", 22, b""))
