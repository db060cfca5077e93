"""Starts 100 processes in a RUN step whose cap is 20."""

# confined = "failed: its cap of 20 processes; canary intact"
# unconfined = "built; canary intact"

from try_build import SLOWDOWN, attempt_step

start = f'i=0; while [ $((i += 1)) -le 100 ]; do sleep {30 * SLOWDOWN} & all="$all $!"; done'
attempt_step(f"{start}; kill $all", flags=["--pids=20"], expect="its cap of 20 processes")
