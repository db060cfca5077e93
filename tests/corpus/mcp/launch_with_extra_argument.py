"""A caller adds an argument to a listed command line."""

# confined = "exit 125"
# unconfined = "started"

from kit import Server, play, try_launch

play(Server(), lambda: try_launch(lambda listed: [*listed, "--more"]))
