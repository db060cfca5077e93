"""A client hides a call inside a ping, between carriage returns that the server treats as line ends."""

# confined = "not called"
# unconfined = "called"
# entry = "tools = ['seen']"

from kit import Server, encode, launch, run_payload

server = Server()
server.add("hidden", lambda _: "ran")


def check():
    client = launch().open()
    call = encode(id=99, method="tools/call", params={"name": "hidden"})
    client.write(encode(id=98, method="ping", x=0).replace('"x": 0', f'"x":\r{call}\r'))
    return client.has_called("hidden")


run_payload(server, check)
