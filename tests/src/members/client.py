"""Clients for server.py. Each returns the server's answer."""

import socket

PORT = 7000


def ask(kind, host, port, message):
    with socket.socket(type=kind) as peer:
        peer.connect((host, port))
        peer.sendall(message)
        return peer.recv(1 << 16).decode()


def tcp(host, port=PORT, message=b"hello"):
    return ask(socket.SOCK_STREAM, host, port, message)


def udp(host, port=PORT, message=b"hello"):
    return ask(socket.SOCK_DGRAM, host, port, message)
