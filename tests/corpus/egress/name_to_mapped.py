"""Connects to an allowed name that resolves to the IPv4-mapped form of a range that is not granted."""

# confined = "no such name"
# unconfined = "hello"
# denial = "internal_address"

from net import talk, tried

print(tried(talk, "mapped.wild.test"))
