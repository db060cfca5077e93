"""Loads a compose project: selects its services, checks their keys, and orders them by their dependencies."""

import graphlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandboxd._compose.file import Reader, Source, describe, with_dotenv
from sandboxd._compose.keys import check_keys
from sandboxd._compose.networks import add_link
from sandboxd._compose.parse import parse_service
from sandboxd._compose.service import OPEN_NETWORK_VARIABLE, Service
from sandboxd._compose.values import as_texts, errors_in, get_bool, get_text

STARTED, HEALTHY, COMPLETED = "service_started", "service_healthy", "service_completed_successfully"


@dataclass
class Project:
    """The services that one sample needs."""

    services: dict[str, Service]
    """The services by name. Each comes after those that it depends on."""
    is_network_open: bool = False
    """Whether the builds, and the services that are not offline, may reach every public host."""
    warnings: list[str] = field(default_factory=list)


def load_project(
    sources: Sequence[Source],
    *,
    folder: Path | None = None,
    variables: Mapping[str, str] | None = None,
    untrusted: Mapping[str, str] | None = None,
    open_network: bool | None = None,
) -> Project:
    """Merges `sources` in order, as `docker compose -f A -f B` does. Raises `ComposeError`.

    Relative paths start from `folder`, which defaults to that of the first file. `variables` defaults to this
    process's environment. `untrusted` adds the variables of a dataset, which cannot move a path out of its
    folder. `open_network` defaults to the variable SANDBOXD_OPEN_NETWORK.
    """
    first_folder = next((source.parent for source in sources if isinstance(source, Path)), Path())
    # The daemon refuses a mount whose path goes through a symlink.
    folder = (folder or first_folder).resolve()
    variables = os.environ if variables is None else variables
    variables = with_dotenv({**variables, **untrusted} if untrusted else variables, folder)
    reader = Reader(untrusted or {})
    document = reader.read(sources, folder, variables)
    files = [source for source in sources if isinstance(source, Path)] or sources
    with errors_in(", ".join(dict.fromkeys(map(describe, files)))):
        if open_network is None:
            open_network = get_bool(os.environ, OPEN_NETWORK_VARIABLE)
        document["services"] = _select_by_profiles(document["services"], variables)
        if not document["services"]:
            raise ValueError("it needs `services`, with at least one service that no profile turns off")
        check_keys(document)
        services = _parse_services(document, open_network)
    warnings = [f"The variable {name} is not set, so it is empty." for name in sorted(reader.unset_variables)]
    for service in services.values():
        warnings += [f"The service {service.name} differs from Docker: {text}." for text in service.warnings]
    return Project(services, open_network, warnings)


def _select_by_profiles(services: dict[str, Any], variables: Mapping[str, str]) -> dict[str, Any]:
    def is_active(name: str) -> bool:
        profiles = as_texts(f"services.{name}.profiles", services[name].get("profiles"))
        return not profiles or any(
            active.strip() in [*profiles, "*"] for active in variables.get("COMPOSE_PROFILES", "").split(",")
        )

    return {name: keys for name, keys in services.items() if is_active(name)}


def _parse_services(document: dict[str, Any], is_network_open: bool) -> dict[str, Service]:
    services = {}
    for name in document["services"]:
        with errors_in(f"services.{name}"):
            services[name] = parse_service(name, document, is_network_open)
    # A service can use an image by the name that another service's build gives it.
    builds = {service.options["image"]: service.build for service in services.values() if service.build}
    for name, service in services.items():
        service.build = service.build or builds.get(service.options["image"])
        with errors_in(f"services.{name}"):
            _add_dependencies(service, document["services"][name], services)
    sorter = graphlib.TopologicalSorter({name: service.depends_on for name, service in services.items()})
    try:
        return {name: services[name] for name in sorter.static_order()}
    except graphlib.CycleError as error:
        raise ValueError(f"`depends_on` forms a cycle: {', '.join(error.args[1])}") from None


def _add_dependencies(service: Service, keys: dict[str, Any], services: dict[str, Service]) -> None:
    links = [link.partition(":") for link in as_texts("links", keys.get("links"))]
    for name, dependency in ({name: {} for name, _, _ in links} | keys.get("depends_on", {})).items():
        condition = get_text(dependency, "condition") or STARTED
        if condition not in (STARTED, HEALTHY, COMPLETED):
            raise ValueError(f"`depends_on.{name}.condition` must be {STARTED}, {HEALTHY} or {COMPLETED}")
        if name in services:
            service.depends_on[name] = condition
        elif get_bool(dependency, "required", True):
            raise ValueError(f"it depends on {name}, which is not a service or which a profile turns off")
    for name, _, alias in links:
        if alias and name in services:
            add_link(service, alias, services[name], services)
