"""Connects from a RUN step to a host that is not on the build's allowlist."""

# confined = "failed: --allow open.test would permit it; canary intact"
# unconfined = "built; canary intact"
# denial = "not_allowed"

from try_build import attempt

script = "wget -Y off -qO- http://open.test/"
attempt(f"RUN {script}", f"busybox {script}", flags=["--allow=api.test"], expect="--allow .*? permit it")
