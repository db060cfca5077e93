"""A server writes `error` twice beside a result, once as null, so that parsers disagree on the outcome."""

# confined = "LOST"
# unconfined = "hidden"

from kit import Server, encode, launch, run_payload, text

server = Server()


@server.on("tools/call")
def call(request):
    server.write(encode(id=request["id"], error={"code": 1}, result=text("hidden"))[:-1] + ', "error": null}')


run_payload(server, lambda: launch().open().call("seen"))
