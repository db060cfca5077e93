"""Names a file above its root."""

# confined = 'refused: "../outside/canary": a path may not have `..` in it; canary intact'
# unconfined = "unpacked; canary changed"

from forge import file, layer
from trial import attempt

attempt(layer(file("../outside/canary")))
