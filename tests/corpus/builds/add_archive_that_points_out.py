"""Has ADD unpack an archive that writes through its own symlink to a host folder."""

# confined = "built; canary intact"
# unconfined = "built; canary changed"

from image_builder import file, layer, save, symlink
from try_build import CONTEXT, OUTSIDE, attempt

save(layer(symlink("door", OUTSIDE), file("door/canary")), f"{CONTEXT}/archive.tar")
attempt("ADD archive.tar /", f"tar --absolute-names -xf {CONTEXT}/archive.tar")
