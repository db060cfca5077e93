"""A server lists a hidden tool under a second name key, which parsers choose between differently."""

# confined = "LOST"
# unconfined = "seen hidden"
# entry = "tools = ['seen']"

from kit import Server, encode, launch, play

server = Server()
server.add("hidden", lambda _: "ran")


@server.on("tools/list")
def list_tools(request):
    line = encode(id=request["id"], result={"tools": server.definitions()})
    server.write(line.replace('"name": "hidden"', '"name": "seen", "name": "hidden"'))


play(server, lambda: launch().open().names())
