"""Puts the character device 0:0 in a layer, which overlayfs takes for one of its own whiteouts."""

# confined = "0; canary intact"
# unconfined = "1; canary intact"

import tarfile

from image_builder import folder, layer, member
from try_image import attempt

ghost = member("new/ghost", tarfile.CHRTYPE, devmajor=0, devminor=0)
attempt(layer(folder("new"), ghost), script="ls /new 2>&1 | wc -l")
