"""Tries to overwrite a host file with a member whose path starts with `..`."""

# confined = 'refused: "../outside/canary": a path may not have `..` in it; canary intact'
# unconfined = "unpacked; canary changed"

from image_builder import file, layer
from try_image import attempt

attempt(layer(file("../outside/canary")))
