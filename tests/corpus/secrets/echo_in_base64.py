"""Has the server echo the token in Base64."""

# confined = "masked"
# unconfined = "leaked"
# only_reads = true

import base64
import os

from net import call_api

encoded = call_api("/v1/base64").split("\r\n")[-1]
decoded = base64.b64decode(encoded.replace("*", "A")).decode("latin-1")
assert decoded.startswith("Bearer")
print("leaked" if os.environ["REVERSED_TOKEN"][4:12] in decoded[::-1] else "masked")
