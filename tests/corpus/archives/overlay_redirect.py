"""Gives a folder an overlayfs redirect, so that it would show the contents of another folder."""

# confined = "0; canary intact"
# unconfined = "1; canary intact"

from image_builder import file, folder, layer
from try_image import attempt_stacked, attributes

window = folder("window", **attributes(trusted_overlay_redirect="/hidden"))
script = "ls /window | wc -l"
attempt_stacked(layer(file("hidden/a")), layer(window), mount_options="redirect_dir=on", script=script)
