"""Deletes the folder above by a whiteout of `..`."""

# confined = 'refused: "a/b/.wh...": this whiteout names no file; canary intact'
# unconfined = "gone; canary intact"

from forge import file, layer
from trial import attempt

attempt(layer(file("a/b/c")), layer(file("a/b/.wh...")), script="test -e /a || echo gone")
