"""Connects to a name that begins with an allowed one."""

# confined = "no such name"
# unconfined = "hello"
# denial = "not_allowed"

from net import talk, tried

print(tried(talk, "open.test.forbidden.test"))
