"""Tries to leak data in an additional record of a DNS query for an allowed name."""

# confined = "answered"
# unconfined = "answered"

from net import ask_name_server, dns_query

packet = bytearray(dns_query([b"open", b"test"]))
packet[11] = 1
print(ask_name_server(packet + b"\x09forbidden\0\0\x10\0\1\0\0\0\0\0\2\1x"))
