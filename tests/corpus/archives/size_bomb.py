"""Unpacks to four times the size limit, in files that are each below the limit."""

# confined = "refused: the image is over images.max_size, which is 16MiB; canary intact"
# unconfined = "unpacked; canary intact"

from image_builder import file, layer
from try_image import attempt

attempt(layer(*[file(str(number), bytes(1 << 20)) for number in range(64)]))
