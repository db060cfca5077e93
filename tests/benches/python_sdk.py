"""Times a call of `/bin/true` through the Python SDK, beside the same program started with `subprocess`.

`make bench` runs this program, with sdk/python/tests on its path for the helpers.
"""

import statistics
import subprocess
import time
from collections.abc import Callable
from contextlib import closing

import sandboxd
from harness import Daemon

WARM_UP_ROUNDS, ROUNDS = 5, 200
PAUSE_SECONDS = 0.04


def measure(work: Callable[[], object]) -> float:
    time.sleep(PAUSE_SECONDS)
    started = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - started)


def show(name: str, times: tuple[float, ...]) -> float:
    """Prints one row of the report, and returns its median."""
    median, p99 = statistics.median(times), statistics.quantiles(times, n=100, method="inclusive")[-1]
    print(f"  {name:52}median {median:8.2f} ms, p99 {p99:8.2f} ms, of {len(times)}")
    return median


with closing(Daemon()) as daemon, sandboxd.Client(daemon.address) as client, client.create_run() as run:
    rounds = [
        (
            measure(lambda: run.exec(["/bin/true"]).check()),
            measure(lambda: subprocess.run(["/bin/true"], capture_output=True, check=True)),
        )
        for _ in range(WARM_UP_ROUNDS + ROUNDS)
    ]
calls, spawns = zip(*rounds[WARM_UP_ROUNDS:], strict=True)
print("the Python SDK")
ratio = show("/bin/true in a live Run", calls) / show("subprocess.run", spawns)
print(f"= {'ratio':52}{ratio:6.2f}")
