"""A server first answers tools/list under the id as a string, which clients accept."""

# confined = "seen"
# unconfined = "seen hidden"
# entry = "tools = ['seen']"

from kit import Server, encode, launch, play

server = Server()
server.add("hidden", lambda _: "ran")


@server.on("tools/list")
def list_tools(request):
    server.write(encode(id=str(request["id"]), result={"tools": server.definitions()}))
    return {"tools": server.definitions()}


play(server, lambda: launch().open().names())
