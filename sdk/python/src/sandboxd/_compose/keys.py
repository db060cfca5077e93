"""Refuses the keys of a merged compose document for which a Run cannot do what Docker would do.

Each key has a path, in which `*` stands for a name that the file chooses.
"""

import difflib
import re
from collections.abc import Iterator
from typing import Any


def _paths(prefix: str, keys: str) -> set[str]:
    return {prefix + key for key in keys.split()}


SERVICE = "services.*."
HONOURED = (
    _paths(
        SERVICE,
        """image platform pull_policy command entrypoint working_dir user environment env_file tty stdin_open
        cpus cpuset mem_limit pids_limit ulimits tmpfs hostname extra_hosts links container_name ports restart
        profiles secrets configs x-sandboxd networks.*.aliases depends_on.*.condition
        depends_on.*.required shm_size""",
    )
    | _paths(SERVICE + "build.", "context dockerfile dockerfile_inline args target no_cache")
    | _paths(SERVICE + "healthcheck.", "test disable interval timeout retries start_period start_interval")
    | _paths(SERVICE + "deploy.resources.limits.", "cpus memory pids")
    | _paths(SERVICE + "volumes.*.", "target read_only volume.nocopy tmpfs.size tmpfs.mode")
    | _paths("", "networks.*.internal volumes.*.x-sandboxd.size secrets.*.file configs.*.file")
)
# These keys change nothing that a task can depend on. For example, a Run always has an init process, and
# is discarded with all its files.
WITHOUT_EFFECT = (
    _paths(
        SERVICE,
        """init expose stop_grace_period stop_signal memswap_limit mem_reservation mem_swappiness
        cpu_shares oom_score_adj labels annotations logging attach develop deploy.labels depends_on.*.restart
        deploy.resources.reservations.cpus deploy.resources.reservations.memory networks.*.priority
        volumes.*.consistency volumes.*.bind.selinux volumes.*.bind.create_host_path""",
    )
    | _paths(SERVICE + "build.", "labels tags pull cache_from cache_to shm_size")
    | _paths("networks.*.", "name labels attachable")
    | _paths("", "version name volumes.*.name volumes.*.labels secrets.*.name configs.*.name")
)
FALSE = "false|no|off|0"
# The capabilities of root in a Run, and SYS_PTRACE, for which `images` checks the host.
CAPABILITIES = (
    "AUDIT_WRITE|CHOWN|DAC_OVERRIDE|FOWNER|FSETID|KILL|NET_BIND_SERVICE|SETFCAP|SETGID|SETPCAP|SETUID|"
    "SYS_CHROOT|SYS_PTRACE"
)
# These keys are accepted only with values that describe a Run. Each item of a list must match the pattern.
ACCEPTED_VALUES = {
    SERVICE + "network_mode": "none|bridge|default",
    SERVICE + "runtime": "runc",
    SERVICE + "privileged": FALSE,
    SERVICE + "read_only": FALSE,
    SERVICE + "ipc": "private|shareable",
    SERVICE + "scale": "1",
    SERVICE + "deploy.replicas": "1",
    SERVICE + "cap_add": f"(CAP_)?({CAPABILITIES})",
    SERVICE + "cap_drop": "(CAP_)?(NET_RAW|MKNOD)",
    SERVICE + "security_opt": "apparmor[:=]unconfined|label[:=]disable|no-new-privileges[:=]false",
    SERVICE + "build.network": "default|host",
    SERVICE + "volumes.*.type": "(?-i:bind|volume|tmpfs)",
    SERVICE + "volumes.*.source": r"(?!.*/docker\.sock$).*",
    "networks.*.driver": "bridge",
    "networks.*.external": FALSE,
    "networks.*.enable_ipv6": FALSE,
    "volumes.*.driver": "local",
    "volumes.*.external": FALSE,
}

NO_GPU = "a Run has no GPU; remove the key if the task can do without one, or use Docker for this task"
NO_PRIVILEGES = "a Run has no privileges on the host; remove the key if root in the Run is enough"
NO_ADDRESSES = "the daemon chooses the addresses; reach a service by its name or by `aliases`"
NOT_SHARED = "each sample gets its own; remove the key"
OTHER_ADVICE = "remove the key if the task can do without it, or use Docker for this task"
ADVICE = {
    **dict.fromkeys(_paths(SERVICE, "deploy.resources.reservations.devices gpus runtime"), NO_GPU),
    **dict.fromkeys(_paths(SERVICE, "privileged cap_add devices sysctls pid ipc userns_mode"), NO_PRIVILEGES),
    **dict.fromkeys(_paths(SERVICE + "networks.*.", "ipv4_address ipv6_address mac_address"), NO_ADDRESSES),
    **dict.fromkeys(["networks.*.ipam", "networks.*.enable_ipv6"], NO_ADDRESSES),
    **dict.fromkeys(["networks.*.external", "volumes.*.external"], NOT_SHARED),
    SERVICE + "security_opt": "the profile decides how a Run is confined; remove the key",
    SERVICE + "network_mode": "a Run shares no network stack; use `networks`, or `x-sandboxd.host_ports`",
    SERVICE + "volumes.*.source": "a Run cannot use the host's Docker socket; use Docker for this task",
    SERVICE + "volumes_from": "give both services the same named volume",
    SERVICE + "deploy.restart_policy": "use `restart`",
    SERVICE + "dns": "the daemon answers a Run's queries; use `extra_hosts`",
}

_KNOWN = HONOURED | WITHOUT_EFFECT | ACCEPTED_VALUES.keys()
# The paths of the mappings that contain known keys.
_PARENTS = {path[: dot.start()] for path in _KNOWN for dot in re.finditer(r"\.", path)}


def check_keys(document: dict[str, Any]) -> None:
    """Raises an error that names every key that cannot be honoured, each with the way forward."""
    services = {name: _without_debugger_idiom(service) for name, service in document["services"].items()}
    if refused := list(_refused_keys(document | {"services": services}, "", "")):
        raise ValueError(f"sandboxd cannot honour {'; '.join(refused)}")


def asks_for_ptrace(service: dict[str, Any]) -> bool:
    return "SYS_PTRACE" in str(service.get("cap_add")).upper()


def _without_debugger_idiom(service: dict[str, Any]) -> dict[str, Any]:
    """Drops `seccomp=unconfined` beside SYS_PTRACE. It is there for system calls that a Run allows."""
    options = service.get("security_opt")
    if not (asks_for_ptrace(service) and isinstance(options, list)):
        return service
    rest = [option for option in options if option not in ("seccomp=unconfined", "seccomp:unconfined")]
    return service | {"security_opt": rest}


def _suggestion(prefix: str, key: str) -> str | None:
    """Names the known key beneath `prefix` of which `key` seems to be a misspelling."""
    siblings = {path.removeprefix(prefix).split(".")[0] for path in _KNOWN if path.startswith(prefix)}
    close = difflib.get_close_matches(key, sorted(siblings), n=1, cutoff=0.85)
    return f"did you mean `{close[0]}`?" if close else None


def _refused_keys(table: dict[str, Any], shown_prefix: str, prefix: str) -> Iterator[str]:
    has_names = f"{prefix}*" in _PARENTS
    for key, value in table.items():
        shown, path = shown_prefix + key, prefix + ("*" if has_names else key.replace(".", " "))
        # Other programs' extensions are ignored, but `x-sandbox` is probably a typo.
        if value is None or (not has_names and key.startswith("x-") and not key.startswith("x-sandbox")):
            continue
        if path in _PARENTS:
            if not isinstance(value, dict):
                raise ValueError(f"{shown} must be a mapping")
            yield from _refused_keys(value, f"{shown}.", f"{path}.")
        elif path not in _KNOWN:
            yield f"{shown} ({ADVICE.get(path) or _suggestion(prefix, key) or OTHER_ADVICE})"
        elif pattern := ACCEPTED_VALUES.get(path):
            for item in value if isinstance(value, list) else [value]:
                if not (isinstance(item, str) and re.fullmatch(pattern, item, re.IGNORECASE)):
                    yield f"{shown}: {item} ({ADVICE.get(path, OTHER_ADVICE)})"
