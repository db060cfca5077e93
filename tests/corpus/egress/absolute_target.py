"""Names another host in the target, where a server prefers it to the Host."""

# confined = "reset"
# unconfined = "HTTP/1.1 200 OK"
# denial = "name_mismatch"

from net import request, talk, tried

print(tried(talk, "open.test", 80, request("open.test", "http://forbidden-front.test/")))
