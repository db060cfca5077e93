"""Makes more folders than the limit on entries, with few members."""

# confined = "refused: the image is over images.max_entries, which is 2000; canary intact"
# unconfined = "unpacked; canary intact"

from forge import file, layer
from trial import attempt

attempt(layer(*[file(f"{number}/{'a/' * 100}b") for number in range(30)]))
