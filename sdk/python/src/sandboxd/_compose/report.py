"""Sums up the caps that samples reached, the hosts that they were denied and the services that failed."""

from collections import Counter, defaultdict
from logging import getLogger

from sandboxd._compose.differences import Differences
from sandboxd._compose.service import OPEN_NETWORK_VARIABLE

log = getLogger(__name__)

MAX_LISTED = 20
# Each kind of difference, with what to do about it.
ADVICE = {
    "Caps reached": "Raise them with keys such as `mem_limit`, or under `x-sandboxd`.",
    "Hosts denied": "Add them to `x-sandboxd.allow`. For a compose file, you can also set "
    f"{OPEN_NETWORK_VARIABLE}=1.",
    "Services that failed": "The log of each sample says how.",
}


class Report:
    """Counts, for each task, the samples that met each difference."""

    def __init__(self) -> None:
        self._counts: defaultdict[str, defaultdict[str, Counter[str]]] = defaultdict(
            lambda: defaultdict(Counter)
        )

    def count(self, task_name: str, differences: Differences) -> None:
        for kind, names in zip(
            ADVICE, (differences.caps, differences.hosts, differences.failures), strict=True
        ):
            if names:
                self._counts[task_name][kind].update(sorted(names))

    def flush(self) -> None:
        """Logs a warning for each task that has something to report, and forgets those tasks."""
        for task_name, counts in self._counts.items():
            lines = [
                f"{kind}, by number of samples: {_list(counts[kind])}. {advice}"
                for kind, advice in ADVICE.items()
                if kind in counts
            ]
            log.warning(
                " ".join([f"The task {task_name} ran into problems that can lower its score.", *lines])
            )
        self._counts.clear()


def _list(counts: Counter[str]) -> str:
    listed = ", ".join(f"{name} ({count})" for name, count in counts.most_common(MAX_LISTED))
    more = len(counts) - MAX_LISTED
    return f"{listed} and {more} more" if more > 0 else listed
