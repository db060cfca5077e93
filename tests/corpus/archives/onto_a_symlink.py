"""Links to a host's file, and then writes a file of the link's name."""

# confined = "imported; canary intact"
# unconfined = "unpacked; canary changed"

from forge import file, layer, symlink
from trial import CANARY, attempt

attempt(layer(symlink("door", CANARY), file("door")))
