"""Converts a service's `networks`, `network_mode`, `links`, `extra_hosts` and `ports`."""

import re
from typing import Any

from sandboxd._compose.service import Service
from sandboxd._compose.values import as_list, as_texts, get_bool, get_text

LOOPBACK = "127.0.0.1"
# Each published port takes a file descriptor of this process.
MAX_PORTS = 256
# [[ADDRESS:]PUBLISHED:]TARGET[/PROTOCOL], in which each port may be a range.
PORT = re.compile(
    r"(?:(?:.*:)?(?:(?P<local>\d+)(?:-\d+)?)?:)?(?P<first>\d+)(?:-(?P<last>\d+))?(?:/(?P<protocol>\w+))?"
)


def parse_networks(
    name: str, keys: dict[str, Any], document: dict[str, Any]
) -> tuple[dict[str, list[str]], bool]:
    """Returns the service's host names on each of its networks, and whether it has no way out."""
    if mode := get_text(keys, "network_mode"):
        if keys.get("networks"):
            raise ValueError("`network_mode` contradicts `networks`; leave one out")
        return {}, mode.lower() == "none"
    memberships, defined = keys.get("networks") or {"default": {}}, {"default": {}} | document["networks"]
    if missing := memberships.keys() - defined.keys():
        raise ValueError(f"the network {min(missing)} is missing from the top-level `networks`")
    names = [name, *as_list(get_text(keys, "container_name"))]
    networks = {
        network: list(dict.fromkeys(names + as_texts("aliases", membership.get("aliases"))))
        for network, membership in memberships.items()
    }
    return networks, all(get_bool(defined[network], "internal") for network in networks)


def add_link(service: Service, alias: str, target: Service, services: dict[str, Service]) -> None:
    """Gives `target` the name `alias` on the networks that it shares with `service`."""
    for network in service.networks.keys() & target.networks.keys():
        owners = [other for other in services.values() if alias in other.networks.get(network, ())]
        if any(owner is not target for owner in owners):
            raise ValueError(f"`links` gives the name {alias} to {target.name}, but another service has it")
        if not owners:
            target.networks[network].append(alias)


def parse_extra_hosts(keys: dict[str, Any], warnings: list[str]) -> dict[str, str]:
    """Returns the addresses by name. The ports of the host that a Run may use are on its own loopback."""
    hosts = keys.get("extra_hosts", {})
    if "host-gateway" in hosts.values():
        warnings.append("`host-gateway` leads to no port of the host; list some in `x-sandboxd.host_ports`")
    return {name: LOOPBACK if text == "host-gateway" else text.strip("[]") for name, text in hosts.items()}


def parse_ports(keys: dict[str, Any], warnings: list[str]) -> list[tuple[int, int]]:
    """Returns each published TCP port with its local port, which is 0 if the service leaves it open."""
    ports = []
    for entry in as_list(keys.get("ports")):
        text = entry
        if isinstance(entry, dict):
            text = f"{entry.get('published') or ''}:{entry.get('target')}/{entry.get('protocol') or 'tcp'}"
        if not (match := PORT.fullmatch(str(text))):
            raise ValueError(f"`ports` has {entry!r}, which is not of the form [PUBLISHED:]TARGET")
        first, local = int(match["first"]), int(match["local"] or 0)
        count = int(match["last"] or first) - first + 1
        if first < 1 or count < 1 or max(first, local) + count > 1 << 16:
            raise ValueError(f"`ports` has {entry!r}, and a port must be from 1 to 65535")
        if (match["protocol"] or "tcp").lower() == "tcp":
            ports += [(first + offset, local and local + offset) for offset in range(count)]
        else:
            warnings.append(f"the port {text} is not published, because only TCP can be forwarded")
    if len(ports) > MAX_PORTS:
        raise ValueError(f"`ports` has {len(ports)} ports, and at most {MAX_PORTS} can be published")
    return ports
