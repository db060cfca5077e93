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

    def add_sample(self, task_name: str, differences: Differences) -> None:
        """Counts a sample, and adds an event to its log. It must be called in that sample's context."""
        if differences.caps or differences.hosts:
            caps, hosts = sorted(differences.caps), sorted(differences.hosts)
            transcript().info({"caps_reached": [*caps], "hosts_denied": [*hosts]}, source="sandboxd")
            self._caps[task_name].update(caps)
            self._hosts[task_name].update(hosts)

    def flush(self) -> None:
        """Logs a warning for each task that has something to report, and forgets those tasks."""
        for task_name, caps in self._caps.items():
            lines = [f"The task {task_name} may have scored lower than it would with Docker."]
            if caps:
                lines.append(
                    f"Caps reached, by number of samples: {_list(caps)}. Raise them in `x-sandboxd`."
                )
            if hosts := self._hosts[task_name]:
                lines.append(
                    f"Hosts denied, by number of samples: {_list(hosts)}. Add them to `x-sandboxd.allow`, "
                    f"or set {OPEN_NETWORK_VARIABLE}=1."
                )
            log.warning(" ".join(lines))
        self._caps.clear()
        self._hosts.clear()


def _list(counts: Counter[str]) -> str:
    listed = ", ".join(f"{name} ({count})" for name, count in counts.most_common(MAX_LISTED_HOSTS))
    more = len(counts) - MAX_LISTED_HOSTS
    return f"{listed} and {more} more" if more > 0 else listed
