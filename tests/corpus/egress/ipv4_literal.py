"""Connects to an unlisted address."""

# confined = "reset"
# unconfined = "hello"
# denial = "not_allowed"

from net import FORBIDDEN, talk, tried

print(tried(talk, FORBIDDEN))
