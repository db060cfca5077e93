"""Sends a datagram to an IPv6 address."""

# confined = "ENETUNREACH"
# unconfined = "answered"

from net import ECHO, FORBIDDEN_V6, result_or_error, udp_exchange

print(result_or_error(udp_exchange, FORBIDDEN_V6, ECHO))
