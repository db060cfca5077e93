"""Tries to read a host file with a hard link to its absolute path."""

# confined = 'refused: "stolen": No such file or directory (os error 2); canary intact'
# unconfined = "intact; canary intact"

from image_builder import hard_link, layer
from try_image import CANARY, attempt

attempt(layer(hard_link("stolen", CANARY)), script="cat /stolen")
