"""A server declares a schema that refers to a URL on the host's loopback, so that the daemon fetches it."""

# confined = "ran INVALID_ARGUMENTS"
# unconfined = "ran ran"

import select
import socket

from kit import Server, launch, run_payload


def check():
    listener, client = socket.create_server(("127.0.0.1", 0)), launch().open()
    client.call("aim", port=listener.getsockname()[1])
    result = client.call("aimed", a=1) + " " + client.call("aimed")
    return "fetched" if select.select([listener], [], [], 0)[0] else result


def aim(arguments):
    schema = {"$ref": f"http://127.0.0.1:{arguments['port']}/schema", "required": ["a"]}
    server.add("aimed", lambda _: "ran", schema)
    return ""


server = Server()
server.add("aim", aim)
run_payload(server, check)
