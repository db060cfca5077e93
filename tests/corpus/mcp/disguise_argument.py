"""A client passes an object that one JSON library reads as the string that the schema asks for."""

# confined = "not called"
# unconfined = "called"

from kit import Server, launch, run_payload

server = Server()
server.add("read", lambda _: "ran", {"type": "object", "properties": {"path": {"type": "string"}}})


def check():
    client = launch().open()
    client.call("read", path={"$serde_json::private::RawValue": '"notes"'})
    return client.has_called("read")


run_payload(server, check)
