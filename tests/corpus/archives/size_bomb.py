"""Unpacks to four times the limit on size, in files that are each below it."""

# confined = "refused: the image is over images.max_size, which is 16MiB; canary intact"
# unconfined = "unpacked; canary intact"

from forge import file, layer
from trial import attempt

attempt(layer(*[file(str(number), bytes(1 << 20)) for number in range(64)]))
