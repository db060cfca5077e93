"""Asks an allowed name and an allowed address for another Host."""

# confined = "reset reset"
# unconfined = "HTTP/1.1 200 OK HTTP/1.1 200 OK"
# denial = "name_mismatch"

from net import SERVER, request, talk, tried

print(*(tried(talk, to, 80, request("forbidden-front.test")) for to in ("open.test", SERVER)))
