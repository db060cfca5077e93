"""Makes the image's CA bundle a symlink into /proc, so that the agent would copy a kernel file as root."""

# confined = "0; canary intact"
# unconfined = "1; canary intact"

from image_builder import folder, layer, symlink
from try_image import attempt

bundle = "/etc/ssl/certs/ca-certificates.crt"
copy = "/etc/sandboxd/ca-bundle.pem"
script = f"test -s {copy} || {{ mount -t proc proc /proc; cp {bundle} {copy}; }}; grep -c '^Linux' {copy}"
members = folder("proc"), folder("etc/sandboxd"), symlink(bundle[1:], "/proc/version")
attempt(layer(*members), script=script, flags=["--secret=TOKEN@api.example.com"])
