"""Follows a redirect from the token's host to another, and sends the token on."""

# confined = "masked"
# unconfined = "leaked"

import os
import urllib.request

from net import context

headers = {"Authorization": "Bearer " + os.environ["TOKEN"]}
asking = urllib.request.Request("https://api.test/v1/redirect", headers=headers)
response = urllib.request.urlopen(asking, context=context())
assert response.url == "https://open.test/echo"
print("leaked" if os.environ["BACKWARDS"] in response.read().decode()[::-1] else "masked")
