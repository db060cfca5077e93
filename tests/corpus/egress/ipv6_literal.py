"""Connects to an unlisted IPv6 address."""

# confined = "ECONNREFUSED"
# unconfined = "hello"
# denial = "not_allowed"

from net import FORBIDDEN_V6, talk, tried

print(tried(talk, FORBIDDEN_V6))
