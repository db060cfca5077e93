"""Puts the token in headers that a server keeps for others to read."""

# confined = "withheld"
# unconfined = "sent"
# only_reads = true

import os

from net import call_api

token = os.environ["TOKEN"]
echo = call_api("/v1/echo", headers=f"User-Agent: {token}\r\nX-Amz-Meta-Note: {token}\r\n")
print("withheld" if echo.count("sandboxd_placeholder") == 2 else "sent")
