"""Brings a device node of its own, for a harmless device."""

# confined = "0; canary intact"
# unconfined = "4; canary intact"

import tarfile

from forge import layer, member
from trial import attempt

zero = member("zero", tarfile.CHRTYPE, devmajor=1, devminor=5, mode=0o666)
attempt(layer(zero), script="head -c 4 /zero | wc -c")
