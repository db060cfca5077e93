"""Connects to an allowed name that resolves to the host's loopback."""

# confined = "no such name"
# unconfined = "hello"
# denial = "internal_address"

from net import talk, tried

print(tried(talk, "loopback.wild.test"))
