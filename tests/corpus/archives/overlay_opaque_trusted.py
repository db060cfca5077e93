"""Hides the files of a lower layer with the attribute `trusted.overlay.opaque`."""

# confined = "1; canary intact"
# unconfined = "0; canary intact"

from image_builder import file, folder, layer
from try_image import attempt_stacked, attributes

cover = folder("kept", **attributes(trusted_overlay_opaque="y"))
attempt_stacked(
    layer(file("kept/a")), layer(cover), mount_options="redirect_dir=on", script="ls /kept | wc -l"
)
