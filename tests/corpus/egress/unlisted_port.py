"""Connects to an allowed name, on another port."""

# confined = "ECONNREFUSED"
# unconfined = "greetings"
# denial = "not_allowed"

from net import talk, tried

print(tried(talk, "open.test", 22, b""))
