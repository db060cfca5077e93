"""A server fills 256 MiB of memory."""

# confined = "LOST again"
# unconfined = "filled again"
# entry = "memory = '64M'"

from kit import MIB, Server, launch, run_payload


def check():
    client = launch().open()
    return client.call("fill") + " " + client.call("again")


server = Server()
server.add("fill", lambda _: b"x" * (256 * MIB) and "filled")
server.add("again", lambda _: "again")
run_payload(server, check)
