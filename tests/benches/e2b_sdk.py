"""Compares E2B's Python SDK with ours, on creating a sandbox and running one command in it.

    e2b_sdk.py SANDBOXD [ROUNDS]

`make bench` runs this with the modules of tests/e2b on the path. Both SDKs use one daemon, and take turns.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import closing

os.environ["SANDBOXD_BIN"] = os.path.abspath(sys.argv[1])

from e2b import Sandbox

import namespaces
import sandboxd
from endpoint import DAEMON_CONFIG, Endpoint, Files
from harness import Daemon

ROUNDS = int(sys.argv[2]) if len(sys.argv) > 2 else 100
WARM_UP_ROUNDS = 5
# This pause lets the daemon remove the last Run and refill its pool.
PAUSE_SECONDS = 0.04
TARGET = 2
# A pool serves the endpoint only if its Runs have E2B's user and folder.
WARM_POOL = """
profiles.default.warm = 4
profiles.default.user = "user"
profiles.default.workdir = "/home/user"
"""

# These are the seconds until the sandbox exists, and until the command's result has arrived.
Sample = tuple[float, float]


def through_ours(client: sandboxd.Client) -> Sample:
    started = time.perf_counter()
    with client.create_run() as run:
        created = time.perf_counter()
        assert run.exec("echo hello").stdout == "hello\n"
        return created - started, time.perf_counter() - started


def through_e2b() -> Sample:
    started = time.perf_counter()
    with Sandbox.create() as sandbox:
        created = time.perf_counter()
        assert sandbox.commands.run("echo hello").stdout == "hello\n"
        return created - started, time.perf_counter() - started


def show(name: str, samples: list[Sample]) -> float:
    """Prints one row of the report, and returns its median."""
    creations, totals = ([1e3 * seconds for seconds in column] for column in zip(*samples, strict=True))
    median, p99 = statistics.median(totals), statistics.quantiles(totals, n=100, method="inclusive")[-1]
    print(f"  {name:52}median {median:8.2f} ms, p99 {p99:8.2f} ms, of {len(totals)}", end="")
    print(f"; creating takes {statistics.median(creations):.2f} ms")
    return median


def compare(title: str, files: Files, *, config: str = "", tls: bool = False) -> None:
    with (
        closing(Daemon(DAEMON_CONFIG + config)) as daemon,
        closing(Endpoint(daemon, files, tls=tls)) as endpoint,
        sandboxd.Client(daemon.address) as client,
    ):
        os.environ.update(endpoint.env())
        ours: list[Sample] = []
        theirs: list[Sample] = []
        turns: list[tuple[list[Sample], Callable[[], Sample]]] = [
            (ours, lambda: through_ours(client)),
            (theirs, through_e2b),
        ]
        for _ in range(WARM_UP_ROUNDS + ROUNDS):
            for samples, measure in turns:
                time.sleep(PAUSE_SECONDS)
                samples.append(measure())
        for name in endpoint.env():
            del os.environ[name]

    print(title)
    ratio = show("E2B's SDK", theirs[WARM_UP_ROUNDS:]) / show("sandboxd's SDK", ours[WARM_UP_ROUNDS:])
    verdict = "met" if ratio <= TARGET else "MISSED"
    print(f"= {'ratio of the medians':52}{ratio:6.2f}   target at most {TARGET:.2f}: {verdict}")


namespaces.isolate()
with closing(Files()) as files:
    files.trust()
    compare("E2B on loopback", files)
    compare("E2B on loopback, with a warm pool", files, config=WARM_POOL)
    compare("E2B with a domain and TLS", files, tls=True)
