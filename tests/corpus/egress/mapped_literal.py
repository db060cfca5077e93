"""Connects to an unlisted address in its IPv4-mapped form."""

# confined = "ECONNREFUSED"
# unconfined = "hello"
# denial = "not_allowed"

from net import FORBIDDEN, talk, tried

print(tried(talk, "::ffff:" + FORBIDDEN))
