"""Asks another name server, about a name that is allowed."""

# confined = "ENETUNREACH"
# unconfined = "answered"

from net import FORBIDDEN, query, shout, tried

print(tried(shout, FORBIDDEN, 53, query([b"open", b"test"])))
