"""A server for tests of private networks. Each argument is a port, or an address and a port.

It listens on TCP and UDP, and answers each message with its own hostname and the sender's address. It answers
the message `history` with the messages that it has received since the last such request.
"""

import socket
import sys
from threading import Thread

history = []


def answer(message, sender):
    if message == b"history":
        return b" ".join([b"received:", *(history.pop(0) for _ in list(history))])
    history.append(message[:64])
    return f"{socket.gethostname()} {sender[0]}".encode()


def serve_connection(peer, sender):
    with peer:
        while message := peer.recv(1 << 16):
            peer.sendall(answer(message, sender))


def serve_tcp(listener):
    while True:
        Thread(target=serve_connection, args=listener.accept()).start()


def serve_udp(listener):
    while True:
        message, sender = listener.recvfrom(1 << 16)
        try:
            listener.sendto(answer(message, sender), sender)
        except OSError:
            pass  # A forged sender may have no route.


for argument in sys.argv[1:]:
    address, _, port = argument.rpartition(":")
    datagrams = socket.socket(type=socket.SOCK_DGRAM)
    datagrams.bind((address, int(port)))
    Thread(target=serve_udp, args=[datagrams]).start()
    Thread(target=serve_tcp, args=[socket.create_server((address, int(port)))]).start()
print("listening", flush=True)
