"""Opens a raw socket."""

# confined = "EPERM"
# unconfined = "ok"

import socket

from probe import attempt

attempt(lambda: socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP))
