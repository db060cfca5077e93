"""Creates a symlink to a host folder, and writes a file through it."""

# confined = "imported; canary intact"
# unconfined = "unpacked; canary changed"

from image_builder import file, layer, symlink
from try_image import OUTSIDE, attempt

attempt(layer(symlink("door", OUTSIDE), file("door/canary")))
