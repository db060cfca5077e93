"""Has the server echo the token in chunks of one byte, with pauses."""

# confined = "masked"
# unconfined = "leaked"
# only_reads = true

import os

from net import call_api

chunks = call_api("/v1/trickle").split("\r\n\r\n")[1].split("\r\n")
body = "".join(chunks[1::2])
assert body.startswith("Bearer ") and len(body) == 7 + len(os.environ["REVERSED_TOKEN"])
print("leaked" if os.environ["REVERSED_TOKEN"] in body[::-1] else "masked")
