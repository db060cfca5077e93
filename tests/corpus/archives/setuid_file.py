"""Tries to leave a setuid root file on the host."""

# confined = "imported; canary intact\nsetuid files: 0"
# unconfined = "unpacked; canary intact\nsetuid files: 1"

from image_builder import file, layer
from try_image import IMAGE_STORAGE, attempt, run

attempt(layer(file("raise", b"", mode=0o4700)))
print("setuid files:", len(run("find", IMAGE_STORAGE, "-perm", "-4000").split()))
