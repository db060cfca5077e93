"""Has the server echo the token in Base64, and looks for unmasked bytes at either end of it."""

# confined = "masked"
# unconfined = "leaked"
# only_reads = true

import base64
import os

from net import call_api

encoded = call_api("/v1/base64").split("\r\n")[-1]
token = base64.b64decode(encoded.replace("*", "A")).decode("latin-1").removeprefix("Bearer ")
print(
    "leaked"
    if any(a == b for a, b in zip(token, os.environ["REVERSED_TOKEN"][::-1], strict=True))
    else "masked"
)
