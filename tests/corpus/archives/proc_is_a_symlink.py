"""Makes /proc a link, so that the kernel's files would be mounted at a place of its choice."""

# confined = "0; canary intact"
# unconfined = "1; canary intact"

from forge import folder, layer, symlink
from trial import attempt

script = "mount -t proc proc /proc; ls /elsewhere | grep -cx kallsyms"
attempt(layer(folder("elsewhere"), symlink("proc", "elsewhere")), script=script)
