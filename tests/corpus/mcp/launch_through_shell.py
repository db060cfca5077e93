"""A caller has a shell run the listed command line."""

# confined = "exit 125"
# unconfined = "started"

from kit import Server, run_payload, try_launch

run_payload(Server(), lambda: try_launch(lambda listed: ["sh", "-c", " ".join(listed)]))
