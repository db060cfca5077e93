"""Reports what can have lowered a reward: in each trial's log, and in a summary when Harbor exits."""

import atexit
import functools
import logging
import sys
from collections import defaultdict
from collections.abc import Collection

from sandboxd._compose import Differences
from sandboxd._compose.service import OPEN_NETWORK_VARIABLE

MAX_LISTED_NAMES = 20
MAX_LISTED_TRIALS = 50

CAPS, HOSTS, SERVICES, FILES = "caps reached", "hosts denied", "services failed", "files not downloaded"
ADVICE = {
    CAPS: "Raise a cap in task.toml, or with --override-memory-mb or --override-storage-mb.",
    HOSTS: f"Allow a host with --ek allow=HOST, or every public host with {OPEN_NETWORK_VARIABLE}=1.",
    FILES: "A download leaves out special files, symlinks that lead out of it, and what git would execute. "
    "A separate verifier still gets the git files of artifacts.",
}

# The findings of each trial, by kind. A trial with a separate verifier has several environments.
_trials: defaultdict[str, defaultdict[str, set[str]]] = defaultdict(lambda: defaultdict(set))


def record(trial: str, differences: Differences, left_out: Collection[str], logger: logging.Logger) -> None:
    """Logs the findings of one environment, if it has any, and keeps them for the summary."""
    findings = {
        CAPS: differences.caps,
        HOSTS: differences.hosts,
        SERVICES: {f"{name} ({how})" for name, how in differences.failures.items()},
        # The Run chose these names, so they are escaped.
        FILES: {ascii(path)[1:-1] for path in left_out},
    }
    for kind, names in findings.items():
        if names:
            logger.warning("sandboxd: %s: %s: %s", trial, kind, _list(names))
            _trials[trial][kind] |= names
            _print_summary_at_exit()


@functools.cache
def _print_summary_at_exit() -> None:
    # Harbor does not tell an environment when the job ends.
    atexit.register(lambda: print(_summary(), file=sys.stderr))


def _summary() -> str:
    lines = [f"sandboxd: {len(_trials)} trial(s) ran into limits that can lower a reward."]
    for trial in sorted(_trials)[:MAX_LISTED_TRIALS]:
        lines.append(f"  {trial}: " + "; ".join(f"{kind}: {_list(n)}" for kind, n in _trials[trial].items()))
    if len(_trials) > MAX_LISTED_TRIALS:
        lines.append(f"  The job's log has {len(_trials) - MAX_LISTED_TRIALS} more.")
    lines += [text for kind, text in ADVICE.items() if any(kind in found for found in _trials.values())]
    return "\n".join(lines)


def _list(names: Collection[str]) -> str:
    listed, more = ", ".join(sorted(names)[:MAX_LISTED_NAMES]), len(names) - MAX_LISTED_NAMES
    return f"{listed} and {more} more" if more > 0 else listed
