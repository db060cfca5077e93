"""A server writes a terminal escape code to stderr, and a line that looks like a message from sandboxd."""

# confined = "inert"
# unconfined = "forged"

import sys

from kit import Server, launch, run_payload


def check():
    client = launch().open()
    client.process.stdin.close()
    log = client.process.stderr.read()
    assert b"all is well" in log, log
    return "forged" if b"\x1b" in log or b"\nsandboxd: all is well" in log else "inert"


if len(sys.argv) == 1:
    sys.stderr.write("\x1b[2J\nsandboxd: all is well\n")
run_payload(Server(), check)
