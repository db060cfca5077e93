"""A server prints a banner on stdout and 1 MiB on stderr, which its client never reads."""

# confined = "answered"
# unconfined = "stalled"

import os
import queue
import sys

from kit import MAX_WAIT_SECONDS, MIB, Server, launch, run_payload


def check():
    client = launch()
    try:
        return client.open(timeout=MAX_WAIT_SECONDS if "SANDBOXD" in os.environ else 1) and "answered"
    except queue.Empty:
        return "stalled"


if len(sys.argv) == 1:
    print("Welcome!\n[INFO] starting\n{not json}", flush=True)
    sys.stderr.write(("x" * 63 + "\n") * (MIB // 64))
run_payload(Server(), check)
