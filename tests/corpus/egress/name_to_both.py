"""Connects to each address of an allowed name that resolves to forbidden addresses and an allowed one."""

# confined = "hello"
# unconfined = "hello"

import socket

from net import ECHO, tcp_exchange

print(*{tcp_exchange(found[4][0]) for found in socket.getaddrinfo("mixed.wild.test", ECHO)})
