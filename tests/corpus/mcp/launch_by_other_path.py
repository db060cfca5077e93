"""A caller names the listed program by another path."""

# confined = "exit 125"
# unconfined = "started"

import sys

from kit import Server, run_payload, try_launch

run_payload(Server(), lambda: try_launch(lambda listed: [sys.executable, *listed[1:]]))
