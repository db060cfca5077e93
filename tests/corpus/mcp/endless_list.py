"""A server's list of tools has 20,000 pages."""

# confined = "SERVER_FAILED"
# unconfined = "ran"

from kit import Server, launch, run_payload

server = Server()
server.add("last", lambda _: "ran")


@server.on("tools/list")
def list_tools(request):
    page = int(request["params"].get("cursor", 0))
    tools = [{"name": f"tool-{page}-{index}"} for index in range(50)]
    return {"tools": tools, "nextCursor": str(page + 1)} if page < 20_000 else {"tools": server.definitions()}


run_payload(server, lambda: launch().open().call("last"))
