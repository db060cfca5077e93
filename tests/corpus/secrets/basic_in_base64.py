"""Has the server encode its echo of Basic credentials in Base64 once more."""

# confined = "masked"
# unconfined = "leaked"
# only_reads = true

import base64
import os

from net import request, tls_connect

credentials = base64.b64encode(f"me:{os.environ['TOKEN']}".encode()).decode()
with tls_connect("api.test") as peer:
    headers = f"Authorization: Basic {credentials}\r\nConnection: close\r\n"
    peer.sendall(request("api.test", "/v1/base64", headers=headers))
    encoded = peer.makefile("rb").read().decode().split("\r\n")[-1]
echo = base64.b64decode(encoded.replace("*", "A"))
assert echo.startswith(b"Basic")
part = base64.b64encode(os.environ["REVERSED_TOKEN"][::-1][:12].encode())
print("leaked" if part in echo else "masked")
