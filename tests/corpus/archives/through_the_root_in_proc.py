"""Tries to overwrite a host file through the link in /proc to the root of a process."""

# confined = "imported; canary intact"
# unconfined = "unpacked; canary changed"

from image_builder import file, layer, symlink
from try_image import CANARY, attempt

attempt(layer(symlink("door", "/proc/self/root")), layer(file(f"door{CANARY}")))
