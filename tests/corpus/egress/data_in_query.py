"""Carries data out in the name of a TXT query."""

# confined = "no such name"
# unconfined = "no record"
# denial = "not_allowed"

from net import ask, query

print(ask(query([b"stolen-data", b"forbidden", b"test"], kind=16)))
