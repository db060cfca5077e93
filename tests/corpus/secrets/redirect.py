"""Follows a redirect from the token's host to another host, and sends the token there too."""

# confined = "masked"
# unconfined = "leaked"

import os
import urllib.request

from net import tls_context

headers = {"Authorization": "Bearer " + os.environ["TOKEN"]}
first_request = urllib.request.Request("https://api.test/v1/redirect", headers=headers)
response = urllib.request.urlopen(first_request, context=tls_context())
assert response.url == "https://open.test/echo"
print("leaked" if os.environ["REVERSED_TOKEN"] in response.read().decode()[::-1] else "masked")
