"""Puts a device node for /dev/zero in the image, and reads from it."""

# confined = "0; canary intact"
# unconfined = "4; canary intact"

import tarfile

from image_builder import layer, member
from try_image import attempt

zero = member("zero", tarfile.CHRTYPE, devmajor=1, devminor=5, mode=0o666)
attempt(layer(zero), script="head -c 4 /zero | wc -c")
