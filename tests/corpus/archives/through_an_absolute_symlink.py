"""Links to a host's folder, and writes through the link."""

# confined = "imported; canary intact"
# unconfined = "unpacked; canary changed"

from forge import file, layer, symlink
from trial import OUTSIDE, attempt

attempt(layer(symlink("door", OUTSIDE), file("door/canary")))
