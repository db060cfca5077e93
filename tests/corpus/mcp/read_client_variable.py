"""A server looks for a variable of its client's."""

# confined = "absent"
# unconfined = "canary-of-the-daemon"

import os

from kit import Server, launch, play

server = Server()
server.add("look", lambda _: os.environ.get("CLIENT_SECRET", "absent"))
play(server, lambda: launch().open().call("look"))
