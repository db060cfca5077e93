"""Has the config of a good image, and a manifest with another layer."""

# confined = "refused: an unpacked layer should have the digest DIGEST, but has DIGEST; canary intact"
# unconfined = "evil; canary intact"

from forge import digest, file, image, layer, shell
from trial import attempt_image

good, evil = layer(file("a", b"good")), layer(file("a", b"evil"))
attempt_image(image(shell(), evil, diff_ids=[digest(shell()), digest(good)]), script="cat /a")
