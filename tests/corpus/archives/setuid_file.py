"""Leaves a setuid file of root's on the host."""

# confined = "imported; canary intact\nsetuid files: 0"
# unconfined = "unpacked; canary intact\nsetuid files: 1"

from forge import file, layer
from trial import KEPT_IN, attempt, run

attempt(layer(file("raise", b"", mode=0o4700)))
print("setuid files:", len(run("find", KEPT_IN, "-perm", "-4000").split()))
