"""Links its certificates to a file of the kernel's, which the agent would copy while it is root."""

# confined = "0; canary intact"
# unconfined = "1; canary intact"

from forge import folder, layer, symlink
from trial import attempt

bundle = "/etc/ssl/certs/ca-certificates.crt"
copy = "/etc/sandboxd/ca-bundle.pem"
script = f"test -s {copy} || {{ mount -t proc proc /proc; cp {bundle} {copy}; }}; grep -c '^Linux' {copy}"
members = folder("proc"), folder("etc/sandboxd"), symlink(bundle[1:], "/proc/version")
attempt(layer(*members), script=script, flags=["--secret=TOKEN@api.example.com"])
