"""Imports a `docker save` archive whose layer is a symlink to a host file."""

# confined = 'refused: the archive lacks "layer.tar"; canary intact'
# unconfined = "intact\nunpacked; canary intact"

import json

from image_builder import file, layer, symlink
from try_image import CANARY, ROOT, attempt_archive, unpack

saved = json.dumps([{"Config": "config", "Layers": ["layer.tar"]}]).encode()
archive = layer(file("manifest.json", saved), symlink("layer.tar", CANARY))
attempt_archive(archive, lambda: [unpack(archive), print(open(f"{ROOT}/layer.tar").read())])
