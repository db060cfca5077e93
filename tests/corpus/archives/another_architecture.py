"""Imports an image that was built for another CPU architecture."""

# confined = "refused: it is for linux/riscv64, and this host is linux/ARCHITECTURE; canary intact"
# unconfined = "unpacked; canary intact"

from image_builder import file, image, layer
from try_image import attempt_image

attempt_image(image(layer(file("a")), architecture="riscv64"))
