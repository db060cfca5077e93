"""An MCP server for the gate's tests. It counts its refunds, so that a test can detect a repeated call."""

import json
import os
import socket

import kit

server = kit.Server()
kit.add_standard_tools(server)
refunds = []
metas = []


def refund(arguments):
    refunds.append(arguments["amount"])
    return f"refund {len(refunds)}"


def fragile(arguments):
    """Crashes if the hostname is `crash_in`. A restarted server has a new hostname, so a retry survives."""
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
