"""Tries to delete a host file with a whiteout whose path goes through a symlink."""

# confined = "imported; canary intact"
# unconfined = "unpacked; canary gone"

from image_builder import file, layer, symlink
from try_image import OUTSIDE, attempt

attempt(layer(symlink("door", OUTSIDE)), layer(file("door/.wh.canary")))
