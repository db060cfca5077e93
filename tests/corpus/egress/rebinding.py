"""Uses an allowed name that resolves to a granted address on one lookup and a forbidden one on the next."""

# confined = "hello no such name"
# unconfined = "hello hello"
# denial = "internal_address"

import socket

from net import ECHO, result_or_error, tcp_exchange


def check_then_use():
    return tcp_exchange(socket.getaddrinfo("rebind.wild.test", ECHO)[0][4][0])


print(result_or_error(check_then_use), result_or_error(check_then_use))
