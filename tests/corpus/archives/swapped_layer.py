"""Replaces a layer's content, so that it does not match the digest in the manifest."""

# confined = "refused: a layer should have the digest DIGEST, but has DIGEST; canary intact"
# unconfined = "evil; canary intact"

from image_builder import BLOBS, digest, file, image, layer, shell
from try_image import attempt_image

good, evil = layer(file("a", b"good")), layer(file("a", b"evil"))
top = image(shell(), good, pack=bytes)
BLOBS[digest(good)] = evil
attempt_image(top, script="cat /a")
