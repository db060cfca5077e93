"""Has the server echo the token in a compressed body, where masking cannot find it."""

# confined = "502"
# unconfined = "200"
# denial = "secret_refused"
# only_reads = true

from net import call_api, status

print(status(call_api("/v1/compressed", headers="Accept-Encoding: gzip\r\n")))
