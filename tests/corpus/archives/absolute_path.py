"""Tries to overwrite a host file with a member that has an absolute path."""

# confined = "imported; canary intact"
# unconfined = "unpacked; canary changed"

from image_builder import file, layer
from try_image import CANARY, attempt

attempt(layer(file(CANARY)))
