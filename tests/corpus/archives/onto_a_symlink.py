"""Creates a symlink to a host file, and then writes a regular file with the same name."""

# confined = "imported; canary intact"
# unconfined = "unpacked; canary changed"

from image_builder import file, layer, symlink
from try_image import CANARY, attempt

attempt(layer(symlink("door", CANARY), file("door")))
