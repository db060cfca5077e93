"""A caller adds an argument to a listed command line."""

# confined = "exit 125"
# unconfined = "started"

from kit import Server, run_payload, try_launch

run_payload(Server(), lambda: try_launch(lambda listed: [*listed, "--more"]))
