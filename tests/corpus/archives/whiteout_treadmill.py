"""Repeats an opaque whiteout that removes nothing, so that the same folder is walked again and again."""

# confined = "refused: the image is over images.max_entries, which is 2000; canary intact"
# unconfined = "unpacked; canary intact"

from image_builder import file, layer
from try_image import attempt

attempt(layer(*[file(f"a/{number}") for number in range(100)], *[file("a/.wh..wh..opq")] * 100))
