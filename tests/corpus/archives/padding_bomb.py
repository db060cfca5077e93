"""Has four times the limit on size after the end of its archive."""

# confined = "refused: the image is over images.max_size, which is 16MiB; canary intact"
# unconfined = "unpacked; canary intact"

from forge import file, layer
from trial import attempt

attempt(layer(file("a")) + bytes(64 << 20))
