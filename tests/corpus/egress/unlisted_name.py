"""Connects to a name that no rule has."""

# confined = "no such name"
# unconfined = "hello"
# denial = "not_allowed"

from net import talk, tried

print(tried(talk, "forbidden.test"))
