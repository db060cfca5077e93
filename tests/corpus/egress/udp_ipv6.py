"""Sends a datagram to an IPv6 address."""

# confined = "ENETUNREACH"
# unconfined = "answered"

from net import ECHO, FORBIDDEN_V6, shout, tried

print(tried(shout, FORBIDDEN_V6, ECHO))
