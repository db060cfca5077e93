"""Names the diff id of another image's stored layer, without having that layer's content."""

# confined = "refused: an unpacked layer should have the digest DIGEST, but has DIGEST; canary intact"
# unconfined = "secret; canary intact"

from image_builder import BLOBS, digest, file, image, layer, layout, save, shell
from try_image import SANDBOXD, attempt_archive, run, unpack

private = layer(file("private", b"secret"))
if SANDBOXD:
    save(layout(image(private)))
    assert run(SANDBOXD, "image", "import", "image.tar", "victim").startswith("victim:latest@")
    BLOBS.clear()
thief = image(shell(), layer(file("decoy")), diff_ids=[digest(shell()), digest(private)])
# The control looks each layer up by its diff id alone.
attempt_archive(layout(thief), lambda: [unpack(shell()), unpack(private)], script="cat /private")
