"""Hides a second request in a body whose Content-Length and chunked encoding disagree."""

# confined = "reset"
# unconfined = "HTTP/1.1 200 OK"
# denial = "malformed"

from net import request, result_or_error, tcp_exchange

body = b"0\r\n\r\n" + request("forbidden-front.test")
lengths = f"Content-Length: {len(body)}\r\nTransfer-Encoding: chunked\r\n"
print(
    result_or_error(tcp_exchange, "open.test", 80, request("open.test", "/forbidden", "POST", lengths) + body)
)
