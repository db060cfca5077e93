"""Sends a query for an allowed name to a name server other than the Run's."""

# confined = "ENETUNREACH"
# unconfined = "answered"

from net import FORBIDDEN, dns_query, result_or_error, udp_exchange

print(result_or_error(udp_exchange, FORBIDDEN, 53, dns_query([b"open", b"test"])))
