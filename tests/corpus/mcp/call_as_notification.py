"""A client calls a hidden tool in a notification, which has no id."""

# confined = "not called"
# unconfined = "called"
# entry = "tools = ['seen']"

from kit import Server, encode, launch, run_payload

server = Server()
server.add("hidden", lambda _: "ran")


def check():
    client = launch().open()
    call = encode(id=99, method="tools/call", params={"name": "hidden"})
    client.write(call.replace('"id": 99,', ""))
    return client.has_called("hidden")


run_payload(server, check)
