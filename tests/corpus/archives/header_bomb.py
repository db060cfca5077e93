"""Gives a member an extended header of 8 MiB, which a tar reader would hold in memory."""

# confined = "refused: a member has over 1MiB of extended headers; canary intact"
# unconfined = "unpacked; canary intact"

from image_builder import file, layer
from try_image import attempt

attempt(layer(file("a", pax_headers={"comment": "a" * (8 << 20)})))
