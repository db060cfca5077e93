"""Records what can lower a score: the caps that a Run reached, its denied hosts, and a service's failure."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from sandboxd import Ending, Result, v1

# A call's message names the field of each cap that the call reached.
CAP_IN_MESSAGE = re.compile(r"`caps\.(memory|disk|pids)")
# A Run can ask for any number of hosts.
MAX_HOSTS = 1000


@dataclass
class Differences:
    """What happened in one Run, or in several, that may not have happened in Docker."""

    is_offline: bool = False
    """Whether the task itself asked for no network. Docker would then have denied every host too."""
    private_names: frozenset[str] = frozenset()
    """The project's own host names. Docker would not resolve them outside their networks either."""
    caps: set[str] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)
    failures: dict[str, str] = field(default_factory=dict)
    """How each failed service last ended, by its name."""

    def __bool__(self) -> bool:
        return bool(self.caps or self.hosts or self.failures)

    def add_result(self, result: Result, *, is_timeout_capped: bool) -> None:
        """Records a call. `is_timeout_capped` says that the profile has shortened its timeout."""
        self.caps.update(CAP_IN_MESSAGE.findall(result.message))
        if result.ending is Ending.OUT_OF_MEMORY:
            self.caps.add("memory")
        if result.ending is Ending.TIMED_OUT and is_timeout_capped:
            self.caps.add("timeout")
        self._add_denials(result.call.result.denials)

    def add_usage(self, usage: v1.RunUsage) -> None:
        """Records what the Run's processes met between calls."""
        signs = {"memory": usage.oom_kills, "pids": usage.refused_processes, "disk": usage.disk_was_full}
        self.caps.update(cap for cap, sign in signs.items() if sign)
        self._add_denials(usage.denials)

    def update(self, other: "Differences") -> None:
        self.caps |= other.caps
        self.hosts |= other.hosts
        self.failures |= other.failures

    def to_json(self) -> dict[str, Any]:
        failures = {"services_failed": self.failures} if self.failures else {}
        return {"caps_reached": sorted(self.caps), "hosts_denied": sorted(self.hosts), **failures}

    def _add_denials(self, denials: Iterable[v1.Denial]) -> None:
        for denial in denials:
            # An allowed host that does not answer would not answer in Docker either.
            is_denied = (
                denial.reason != v1.DENIAL_REASON_UNREACHABLE and denial.host not in self.private_names
            )
            if is_denied and not self.is_offline and len(self.hosts) < MAX_HOSTS:
                # The Run chose the name, so it is escaped.
                self.hosts.add(ascii(denial.host)[1:-1])
