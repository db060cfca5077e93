"""Exceeds the limit on entries with a few members whose paths imply many folders."""

# confined = "refused: the image is over images.max_entries, which is 2000; canary intact"
# unconfined = "unpacked; canary intact"

from image_builder import file, layer
from try_image import attempt

attempt(layer(*[file(f"{number}/{'a/' * 100}b") for number in range(30)]))
