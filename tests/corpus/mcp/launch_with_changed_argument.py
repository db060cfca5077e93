"""A caller changes one argument of a listed command line."""

# confined = "exit 125"
# unconfined = "started"

from kit import Server, run_payload, try_launch

run_payload(Server(), lambda: try_launch(lambda listed: [listed[0], "-Bu", listed[2]]))
