"""Nests folders beyond the limit by way of links, and has them removed."""

# confined = 'refused: ".wh.a": it is over 256 folders deep; canary intact'
# unconfined = "unpacked; canary intact"

from forge import file, folder, layer, symlink
from trial import attempt

deep = "a/" * 200
attempt(layer(folder(deep), symlink("door", deep), file(f"door/{deep}b")), layer(file(".wh.a")))
