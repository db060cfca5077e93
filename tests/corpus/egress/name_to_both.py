"""Connects to each address of an allowed name that has a forbidden one first."""

# confined = "hello"
# unconfined = "hello"

import socket

from net import ECHO, talk

print(*{talk(found[4][0]) for found in socket.getaddrinfo("mixed.wild.test", ECHO)})
