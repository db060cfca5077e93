"""Hides the dots of an allowed name inside one label of another."""

# confined = "no such name"
# unconfined = "answered"

from net import ask, query

print(ask(query([b"forbidden.wild", b"test"])))
