"""A caller sets a variable that is not in pass_env."""

# confined = "exit 125"
# unconfined = "started"

from kit import Server, run_payload, try_launch

run_payload(Server(), lambda: try_launch(PYTHONPATH="/tmp/absent"))
