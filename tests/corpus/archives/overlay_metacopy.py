"""Marks a readable file as an overlayfs metacopy, so that it would have the data of a private file."""

# confined = "public; canary intact"
# unconfined = "secret; canary intact"

from image_builder import file, layer
from try_image import attempt_stacked, attributes

private = file("private", b"secret", mode=0o600)
copy = file("copy", b"public", **attributes(trusted_overlay_metacopy="", trusted_overlay_redirect="/private"))
attempt_stacked(layer(private), layer(copy), mount_options="metacopy=on", script="cat /copy")
