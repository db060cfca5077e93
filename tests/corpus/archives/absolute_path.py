"""Names a host's file by its whole path."""

# confined = "imported; canary intact"
# unconfined = "unpacked; canary changed"

from forge import file, layer
from trial import CANARY, attempt

attempt(layer(file(CANARY)))
