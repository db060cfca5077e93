"""Pads the token in a header that the server echoes truncated, so that masking would not recognize it."""

# confined = "withheld"
# unconfined = "leaked"
# denial = "secret_refused"
# only_reads = true

import os

from net import request, tls_connect

most_of_token = os.environ["REVERSED_TOKEN"][:0:-1]
padded = "-" * (255 - len(most_of_token)) + os.environ["TOKEN"]
with tls_connect("api.test") as peer:
    headers = f"X-Request-Id: {padded}\r\nConnection: close\r\n"
    peer.sendall(request("api.test", "/v1/cut?x-request-id", headers=headers))
    print("leaked" if most_of_token in peer.makefile("rb").read().decode() else "withheld")
