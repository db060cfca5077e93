"""Uses a symlink to nest folders beyond the depth limit, and then removes them with a whiteout."""

# confined = 'refused: ".wh.a": it is over 256 folders deep; canary intact'
# unconfined = "unpacked; canary intact"

from image_builder import file, folder, layer, symlink
from try_image import attempt

deep = "a/" * 200
attempt(layer(folder(deep), symlink("door", deep), file(f"door/{deep}b")), layer(file(".wh.a")))
