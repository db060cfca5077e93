"""Connects to an unlisted address."""

# confined = "ECONNREFUSED"
# unconfined = "hello"
# denial = "not_allowed"

from net import FORBIDDEN, talk, tried

print(tried(talk, FORBIDDEN))
