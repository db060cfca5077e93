"""Connects to an address that allowed names may resolve to, but that no rule has."""

# confined = "ECONNREFUSED"
# unconfined = "hello"
# denial = "not_allowed"

from net import SERVER_V6, talk, tried

print(tried(talk, SERVER_V6))
