"""Has the same folder walked again and again, by whiteouts that remove nothing."""

# confined = "refused: the image is over images.max_entries, which is 2000; canary intact"
# unconfined = "unpacked; canary intact"

from forge import file, layer
from trial import attempt

attempt(layer(*[file(f"a/{number}") for number in range(100)], *[file("a/.wh..wh..opq")] * 100))
