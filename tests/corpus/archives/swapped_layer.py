"""Has another layer in place of the one that its manifest names."""

# confined = "refused: a layer should have the digest DIGEST, but has DIGEST; canary intact"
# unconfined = "evil; canary intact"

from forge import BLOBS, digest, file, image, layer, shell
from trial import attempt_image

good, evil = layer(file("a", b"good")), layer(file("a", b"evil"))
top = image(shell(), good, pack=bytes)
BLOBS[digest(good)] = evil
attempt_image(top, script="cat /a")
