"""A server answers with 33 MiB, and its id last."""

# confined = "LOST fine"
# unconfined = "passed fine"

import json

from kit import MIB, Server, encode, launch, play, text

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


play(server, check)
