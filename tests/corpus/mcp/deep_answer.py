"""A server answers with JSON that is nested 200 levels deep."""

# confined = "LOST fine"
# unconfined = "passed fine"

from kit import Server, encode, launch, run_payload, text

server = Server()
server.add("fine", lambda _: "fine")
server.add("odd", None)


@server.on("tools/call")
def call(request):
    if request["params"]["name"] == "fine":
        return text("fine")
    extra = "[" * 200 + "]" * 200
    server.write(
        encode(result={**text("passed"), "extra": 0}, id=request["id"]).replace(
            '"extra": 0', '"extra": ' + extra
        )
    )


def check():
    client = launch().open()
    return client.call("odd") + " " + client.call("fine")


run_payload(server, check)
