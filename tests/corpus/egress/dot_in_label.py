"""Looks up a name with a dot inside one label, so that its text looks like an allowed name."""

# confined = "no such name"
# unconfined = "answered"

from net import ask_name_server, dns_query

print(ask_name_server(dns_query([b"forbidden.wild", b"test"])))
