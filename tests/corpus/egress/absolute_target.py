"""Names a forbidden host in an absolute request target, which a server prefers to the Host header."""

# confined = "reset"
# unconfined = "HTTP/1.1 200 OK"
# denial = "name_mismatch"

from net import request, result_or_error, tcp_exchange

print(result_or_error(tcp_exchange, "open.test", 80, request("open.test", "http://forbidden-front.test/")))
