"""Deletes a host's file by a whiteout beyond a link."""

# confined = "imported; canary intact"
# unconfined = "unpacked; canary gone"

from forge import file, layer, symlink
from trial import OUTSIDE, attempt

attempt(layer(symlink("door", OUTSIDE)), layer(file("door/.wh.canary")))
