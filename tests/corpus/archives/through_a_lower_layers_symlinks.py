"""Climbs out by two links of one layer, and writes through them in the next."""

# confined = "imported; canary intact"
# unconfined = "unpacked; canary changed"

from forge import file, layer, symlink
from trial import attempt

attempt(layer(symlink("here", "."), symlink("door", "here/../outside")), layer(file("door/canary")))
