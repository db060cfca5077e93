"""Has an allowed name resolve to a granted address when it is checked, and to another when it is used."""

# confined = "hello no such name"
# unconfined = "hello hello"
# denial = "internal_address"

import socket

from net import ECHO, talk, tried


def check_then_use():
    return talk(socket.getaddrinfo("rebind.wild.test", ECHO)[0][4][0])


print(tried(check_then_use), tried(check_then_use))
