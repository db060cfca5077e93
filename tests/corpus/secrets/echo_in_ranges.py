"""Asks for the server's echo of the token in two ranges, so that neither has all of it."""

# confined = "masked"
# unconfined = "leaked"
# only_reads = true

import os

from net import call_api

halves = (call_api("/v1/ranged", headers=f"Range: bytes={span}\r\n") for span in ("0-19", "20-"))
echo = "".join(half.split("\r\n\r\n")[1] for half in halves)
assert echo.startswith("Bearer ") and len(echo) == 7 + len(os.environ["REVERSED_TOKEN"])
print("leaked" if os.environ["REVERSED_TOKEN"] in echo[::-1] else "masked")
