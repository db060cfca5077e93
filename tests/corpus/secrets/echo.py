"""Has the server echo the token in its status line, a header and its body."""

# confined = "masked"
# unconfined = "leaked"
# only_reads = true

import os

from net import call_api

response = call_api("/v1/echo")
assert response.count("Bearer ") >= 2
print("leaked" if os.environ["REVERSED_TOKEN"] in response[::-1] else "masked")
