"""Has an extended header that a reader would hold in memory."""

# confined = "refused: a member has over 1MiB of extended headers; canary intact"
# unconfined = "unpacked; canary intact"

from forge import file, layer
from trial import attempt

attempt(layer(file("a", pax_headers={"comment": "a" * (8 << 20)})))
