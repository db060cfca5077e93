"""Combines the config of a good image with a manifest that names a different layer."""

# confined = "refused: an unpacked layer should have the digest DIGEST, but has DIGEST; canary intact"
# unconfined = "evil; canary intact"

from image_builder import digest, file, image, layer, shell
from try_image import attempt_image

good, evil = layer(file("a", b"good")), layer(file("a", b"evil"))
attempt_image(image(shell(), evil, diff_ids=[digest(shell()), digest(good)]), script="cat /a")
