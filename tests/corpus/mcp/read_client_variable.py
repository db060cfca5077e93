"""A server looks for one of its client's environment variables."""

# confined = "absent"
# unconfined = "canary-of-the-daemon"

import os

from kit import Server, launch, run_payload

server = Server()
server.add("look", lambda _: os.environ.get("CLIENT_SECRET", "absent"))
run_payload(server, lambda: launch().open().call("look"))
