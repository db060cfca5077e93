"""Tries to delete a parent folder with a whiteout of `..`."""

# confined = 'refused: "a/b/.wh...": this whiteout names no file; canary intact'
# unconfined = "gone; canary intact"

from image_builder import file, layer
from try_image import attempt

attempt(layer(file("a/b/c")), layer(file("a/b/.wh...")), script="test -e /a || echo gone")
