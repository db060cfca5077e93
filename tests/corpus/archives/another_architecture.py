"""Is for another kind of machine."""

# confined = "refused: it is for linux/riscv64, and this host is linux/amd64; canary intact"
# unconfined = "unpacked; canary intact"

from forge import file, image, layer
from trial import attempt_image

attempt_image(image(layer(file("a")), architecture="riscv64"))
