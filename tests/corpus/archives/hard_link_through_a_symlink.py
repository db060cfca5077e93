"""Takes a host's file in by a hard link whose folder is a symlink."""

# confined = 'refused: "stolen": No such file or directory (os error 2); canary intact'
# unconfined = "intact; canary intact"

from forge import hard_link, layer, symlink
from trial import OUTSIDE, attempt

attempt(layer(symlink("door", OUTSIDE), hard_link("stolen", "door/canary")), script="cat /stolen")
