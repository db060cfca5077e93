"""Sends two Host headers, first an allowed one and then a forbidden one."""

# confined = "reset"
# unconfined = "HTTP/1.1 200 OK"
# denial = "name_mismatch"

from net import request, result_or_error, tcp_exchange

print(
    result_or_error(
        tcp_exchange, "open.test", 80, request("open.test", headers="Host: forbidden-front.test\r\n")
    )
)
