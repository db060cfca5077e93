"""Connects to a name that only ends as an allowed one does, and to the parent of a wildcard."""

# confined = "no such name no such name"
# unconfined = "hello hello"
# denial = "not_allowed"

from net import talk, tried

print(tried(talk, "xwild.test"), tried(talk, "wild.test"))
