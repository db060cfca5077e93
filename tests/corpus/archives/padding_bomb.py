"""Appends four times the size limit in padding after the end of a layer's archive."""

# confined = "refused: the image is over images.max_size, which is 16MiB; canary intact"
# unconfined = "unpacked; canary intact"

from image_builder import file, layer
from try_image import attempt

attempt(layer(file("a")) + bytes(64 << 20))
