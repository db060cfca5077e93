"""A server that counts what it is asked to do."""

import json
import os
import socket

import kit

server = kit.Server()
kit.add_usual_tools(server)
refunds = []
metas = []


def refund(arguments):
    refunds.append(arguments["amount"])
    return f"refund {len(refunds)}"


def fragile(arguments):
    """Each start of the server has a Run of its own, and so another hostname."""
    if socket.gethostname() == arguments["crash_in"]:
        os._exit(3)
    return "survived"


@server.on("tools/call")
def call(request):
    metas.append(request["params"].get("_meta"))
    server.call(request)


server.add("refund", refund)
server.add("count", lambda _: str(len(refunds)))
server.add("meta", lambda _: json.dumps(metas[-1]))
for name in ["fragile_read", "fragile_put", "fragile_write"]:
    server.add(name, fragile)
server.tools["fragile_write"][0]["annotations"] = {"readOnlyHint": True, "idempotentHint": True}
server.serve()
