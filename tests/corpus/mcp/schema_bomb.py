"""A server declares a short schema that takes billions of steps to check."""

# confined = "INVALID_ARGUMENTS fine"
# unconfined = "ran fine"

from kit import Server, launch, run_payload


def check():
    client = launch().open()
    return client.call("bomb") + " " + client.call("fine")


levels = {f"n{level}": {"anyOf": [{"$ref": f"#/$defs/n{level + 1}"}] * 2} for level in range(32)}
server = Server()
server.add(
    "bomb", lambda _: "ran", {"$ref": "#/$defs/n0", "$defs": {**levels, "n32": {"required": ["absent"]}}}
)
server.add("fine", lambda _: "fine")
run_payload(server, check)
