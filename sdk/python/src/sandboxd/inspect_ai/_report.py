"""Reports the caps that samples reached and the hosts that they were denied: in each log, and at the end."""

from collections import Counter, defaultdict
from logging import getLogger

from inspect_ai.log import transcript

from sandboxd._compose.differences import Differences
from sandboxd._compose.service import OPEN_NETWORK_VARIABLE

log = getLogger(__name__)

MAX_LISTED_HOSTS = 20


class Report:
    """Counts, for each task, the samples that met each cap and each denied host."""

    def __init__(self) -> None:
        self._caps: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._hosts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def count(self, task_name: str, differences: Differences) -> None:
        if differences.caps or differences.hosts:
            self._caps[task_name].update(sorted(differences.caps))
            self._hosts[task_name].update(sorted(differences.hosts))

    def flush(self) -> None:
        """Logs a warning for each task that has something to report, and forgets those tasks."""
        for task_name, caps in self._caps.items():
            lines = [f"The task {task_name} ran into limits that can lower its score."]
            if caps:
                lines.append(
                    f"Caps reached, by number of samples: {_list(caps)}. Raise them with keys such as "
                    "`mem_limit`, or under `x-sandboxd`."
                )
            if hosts := self._hosts[task_name]:
                lines.append(
                    f"Hosts denied, by number of samples: {_list(hosts)}. Add them to `x-sandboxd.allow`. "
                    f"For a compose file, you can also set {OPEN_NETWORK_VARIABLE}=1."
                )
            log.warning(" ".join(lines))
        self._caps.clear()
        self._hosts.clear()


def add_to_sample_log(differences: Differences) -> None:
    """Adds an event to the log of the current sample, if there is anything to report."""
    if differences.caps or differences.hosts:
        caps, hosts = sorted(differences.caps), sorted(differences.hosts)
        transcript().info({"caps_reached": [*caps], "hosts_denied": [*hosts]}, source="sandboxd")


def _list(counts: Counter[str]) -> str:
    listed = ", ".join(f"{name} ({count})" for name, count in counts.most_common(MAX_LISTED_HOSTS))
    more = len(counts) - MAX_LISTED_HOSTS
    return f"{listed} and {more} more" if more > 0 else listed
