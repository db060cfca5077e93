"""Writes 32 MiB in a RUN step whose disk has 16 MiB."""

# confined = "failed: disk of 16MiB is full; canary intact"
# unconfined = "built; canary intact"

from try_build import attempt_step

attempt_step("dd if=/dev/zero of=filler bs=1M count=32", flags=["--disk=16M"], expect="disk of .* is full")
