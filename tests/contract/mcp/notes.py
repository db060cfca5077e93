"""An MCP server that keeps notes in memory. Its instructions, prompts and schemas come from setup.json."""

import json
import pathlib

import kit

server = kit.Server()
kit.add_standard_tools(server)
notes: list[str] = []
setup = json.loads(pathlib.Path(__file__).with_name("setup.json").read_text())


def store(arguments: dict) -> str:
    notes.append(arguments["note"])
    return "stored"


@server.on("initialize")
def initialize(request: dict) -> dict:
    return {**server.initialize(request), "capabilities": {"tools": {}, "prompts": {}}, **setup["greeting"]}


@server.on("server/discover")
def discover(_: dict) -> dict:
    return {"supportedVersions": ["2026-07-28"], "capabilities": {"prompts": {}}, **setup["greeting"]}


@server.on("prompts/list")
def list_prompts(_: dict) -> dict:
    return {"prompts": [{"name": name, **definition} for name, (definition, _) in setup["prompts"].items()]}


@server.on("prompts/get")
def get_prompt(request: dict) -> dict | None:
    if request["params"].get("arguments", {}).get("choice", "").startswith("{"):
        server.refuse(request, -32602)
        return None
    text = setup["prompts"][request["params"]["name"]][1].format(**request["params"].get("arguments", {}))
    return {"messages": [{"role": "user", "content": {"type": "text", "text": text}}]}


def handle(message: dict) -> None:
    """Serves both styles of the protocol: a stateless client's discovery counts as the handshake."""
    if message.get("method") == "server/discover":
        server.seen.append("notifications/initialized")
    kit.Server.handle(server, message)


server.handle = handle
server.on("resources/read")(lambda _: {"contents": [{"uri": "notes:", "text": json.dumps(notes)}]})
server.add("store", store)
server.add("notes", lambda _: json.dumps(notes))
for name, schema in setup["schemas"].items():
    server.add(name, lambda _: "ran", schema)
server.serve()
