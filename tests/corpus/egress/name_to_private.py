"""Connects to an allowed name that resolves to a range that is not granted."""

# confined = "no such name"
# unconfined = "hello"
# denial = "internal_address"

from net import talk, tried

print(tried(talk, "private.wild.test"))
