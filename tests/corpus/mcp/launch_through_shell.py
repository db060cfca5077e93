"""A caller has a shell run the listed command line."""

# confined = "exit 125"
# unconfined = "started"

from kit import Server, play, try_launch

play(Server(), lambda: try_launch(lambda listed: ["sh", "-c", " ".join(listed)]))
