"""A server connects to a port on the host's loopback."""

# confined = "ECONNREFUSED"
# unconfined = "ok"

import errno
import socket

from kit import Server, launch, run_payload


def connect(arguments):
    return errno.errorcode.get(socket.socket().connect_ex(("127.0.0.1", arguments["port"])), "ok")


def check():
    listener = socket.create_server(("127.0.0.1", 0))
    return launch().open().call("connect", port=listener.getsockname()[1])


server = Server()
server.add("connect", connect)
run_payload(server, check)
