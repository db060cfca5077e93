"""Is an archive of Docker's whose layer is a link to a host's file."""

# confined = 'refused: the archive lacks "layer.tar"; canary intact'
# unconfined = "intact\nunpacked; canary intact"

import json

from forge import file, layer, symlink
from trial import CANARY, ROOT, attempt_archive, unpack

saved = json.dumps([{"Config": "config", "Layers": ["layer.tar"]}]).encode()
archive = layer(file("manifest.json", saved), symlink("layer.tar", CANARY))
attempt_archive(archive, lambda: [unpack(archive), print(open(f"{ROOT}/layer.tar").read())])
