"""Points outside the root with two symlinks in one layer, and writes through them in the next layer."""

# confined = "imported; canary intact"
# unconfined = "unpacked; canary changed"

from image_builder import file, layer, symlink
from try_image import attempt

attempt(layer(symlink("here", "."), symlink("door", "here/../outside")), layer(file("door/canary")))
