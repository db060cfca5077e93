"""Makes /proc a symlink, so that procfs would be mounted at a path that the image chooses."""

# confined = "0; canary intact"
# unconfined = "1; canary intact"

from image_builder import folder, layer, symlink
from try_image import attempt

script = "mount -t proc proc /proc; ls /elsewhere | grep -cx kallsyms"
attempt(layer(folder("elsewhere"), symlink("proc", "elsewhere")), script=script)
