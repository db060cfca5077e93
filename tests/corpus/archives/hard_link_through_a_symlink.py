"""Tries to read a host file with a hard link whose target path goes through a symlink."""

# confined = 'refused: "stolen": No such file or directory (os error 2); canary intact'
# unconfined = "intact; canary intact"

from image_builder import hard_link, layer, symlink
from try_image import OUTSIDE, attempt

attempt(layer(symlink("door", OUTSIDE), hard_link("stolen", "door/canary")), script="cat /stolen")
