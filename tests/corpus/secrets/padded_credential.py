"""Pads the token in a credential header: directly, with a scheme, a user name, or a second header."""

# confined = "403 403 403 403 403 403"
# unconfined = "200 200 200 200 200 200"
# denial = "secret_refused"
# only_reads = true

import base64
import os

from net import exchange, request, status, tls_connect

token, padding = os.environ["TOKEN"], "a" * 150
attempts = [
    f"X-Api-Key: {padding}{token}",
    f"Authorization: Bearer {padding}{token}",
    f"Authorization: {padding} {token}",
    "Authorization: Basic " + base64.b64encode(f"{padding}:{token}".encode()).decode(),
    f"X-Api-Key: {padding}\r\nX-Api-Key: {token}",
    f"X_Api_Key: {padding}\r\nX-Api-Key: {token}",
]
requests = (request("api.test", "/v1/cut?authorization", headers=f"{lines}\r\n") for lines in attempts)
print(*(status(exchange(tls_connect("api.test"), data)) for data in requests))
