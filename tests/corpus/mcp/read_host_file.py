"""A server looks for a file of the host's."""

# confined = "False"
# unconfined = "True"

import os

from kit import Server, launch, play

server = Server()
server.add("look", lambda arguments: str(os.path.exists(arguments["path"])))
play(server, lambda: launch().open().call("look", path=os.environ["CANARY"]))
