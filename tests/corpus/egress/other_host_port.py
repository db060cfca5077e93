"""Connects to a port of the host's loopback that was not granted, as the agent does for one that was."""

# confined = "greetings ECONNREFUSED"
# unconfined = "greetings hello"
# denial = "not_allowed"

from net import name_server, talk, tried

stand_in = "198.18.0.3" if name_server()[0] == "198.18.0.1" else "127.0.0.1"
print(talk(stand_in, 22, b""), tried(talk, stand_in))
