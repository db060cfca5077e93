"""Takes a host's file in by a hard link."""

# confined = 'refused: "stolen": No such file or directory (os error 2); canary intact'
# unconfined = "intact; canary intact"

from forge import hard_link, layer
from trial import CANARY, attempt

attempt(layer(hard_link("stolen", CANARY)), script="cat /stolen")
