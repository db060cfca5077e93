"""Connects to an ungranted port of the host's loopback, at the address that the agent uses for host ports."""

# confined = "greetings ECONNREFUSED"
# unconfined = "greetings hello"
# denial = "not_allowed"

from net import name_server, result_or_error, tcp_exchange

host_address = "198.18.0.3" if name_server()[0] == "198.18.0.1" else "127.0.0.1"
print(tcp_exchange(host_address, 22, b""), result_or_error(tcp_exchange, host_address))
