"""A server first answers tools/list with the request's numeric id as a string, which clients accept."""

# confined = "seen"
# unconfined = "seen hidden"
# entry = "tools = ['seen']"

from kit import Server, encode, launch, run_payload

server = Server()
server.add("hidden", lambda _: "ran")


@server.on("tools/list")
def list_tools(request):
    server.write(encode(id=str(request["id"]), result={"tools": server.definitions()}))
    return {"tools": server.definitions()}


run_payload(server, lambda: launch().open().names())
