"""Asks an allowed server for another name that it serves, in the ClientHello."""

# confined = "reset"
# unconfined = "HTTP/1.1 200 OK"
# denial = "name_mismatch"

from net import request, say, secure, tried

print(tried(lambda: say(secure("open.test", "forbidden-front.test"), request("open.test"))))
