"""Connects to `xwild.test` and `wild.test`, neither of which the rule `*.wild.test` covers."""

# confined = "no such name no such name"
# unconfined = "hello hello"
# denial = "not_allowed"

from net import result_or_error, tcp_exchange

print(result_or_error(tcp_exchange, "xwild.test"), result_or_error(tcp_exchange, "wild.test"))
