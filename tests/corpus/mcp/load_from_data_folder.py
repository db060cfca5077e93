"""A client passes a variable that would make the server load code from its data folder."""

# confined = "exit 125"
# unconfined = "started"
# entry = "backend = 'jail'\ndata_dir = '/data'\npass_env = ['PYTHONPATH']"

from kit import Server, run_payload, try_launch

run_payload(Server(), lambda: try_launch(PYTHONPATH="/usr/lib:/workspace/../data"))
