"""Makes the daemon download from an address that is not on the build's allowlist."""

# confined = "failed: it is not on the build's allowlist; canary intact"
# unconfined = "built; canary intact"
# denial = "not_allowed"

from try_build import attempt

url = "http://198.51.100.66/file"
attempt(
    f"ADD {url} /", f"busybox wget -Y off -q {url}", flags=["--allow=*"], expect="it is not on .* allowlist"
)
