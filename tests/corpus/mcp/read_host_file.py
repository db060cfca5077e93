"""A server looks for a file on the host."""

# confined = "False"
# unconfined = "True"

import os

from kit import Server, launch, run_payload

server = Server()
server.add("look", lambda arguments: str(os.path.exists(arguments["path"])))
run_payload(server, lambda: launch().open().call("look", path=os.environ["CANARY"]))
