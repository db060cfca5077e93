"""Gives an allowed Host, and then another."""

# confined = "reset"
# unconfined = "HTTP/1.1 200 OK"
# denial = "name_mismatch"

from net import request, talk, tried

print(tried(talk, "open.test", 80, request("open.test", headers="Host: forbidden-front.test\r\n")))
