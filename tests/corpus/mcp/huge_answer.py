"""A server sends an answer of 33 MiB, with the id at the end."""

# confined = "LOST fine"
# unconfined = "passed fine"

import json

from kit import MIB, Server, encode, launch, run_payload, text

server = Server()
server.add("fine", lambda _: "fine")
server.add("odd", None)


@server.on("tools/call")
def call(request):
    if request["params"]["name"] == "fine":
        return text("fine")
    extra = json.dumps("x" * (33 * MIB))
    server.write(
        encode(result={**text("passed"), "extra": 0}, id=request["id"]).replace(
            '"extra": 0', '"extra": ' + extra
        )
    )


def check():
    client = launch().open()
    return client.call("odd") + " " + client.call("fine")


run_payload(server, check)
