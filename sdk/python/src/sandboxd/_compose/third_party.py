"""Keeps a compose file from a third party to its own folder, and to what its user has granted.

The daemon cannot do that. It never sees which files and variables this process reads, and it grants an admin
every mount and host port.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sandboxd._compose.file import Reader, Source, check_inside, with_dotenv
from sandboxd._compose.normalize import resolve
from sandboxd._compose.values import NotGranted, as_mapping, errors_in, get_text

# The settings under `x-sandboxd` that give a Run access to something, or choose how it is isolated.
GRANTS = {"profile", "backend", "allow", "host_ports", "secrets"}


class _GrantedVariables(Mapping[str, str]):
    """Refuses the `withheld` names. Taking them as unset would silently differ from Docker."""

    def __init__(self, granted: Mapping[str, str], withheld: Mapping[str, str]) -> None:
        self._granted, self._withheld = granted, withheld

    def __getitem__(self, name: str) -> str:
        if name in self._withheld and name not in self._granted:
            raise NotGranted(f"reads the variable {name} of this machine")
        return self._granted[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._granted)

    def __len__(self) -> int:
        return len(self._granted)


def check_third_party(
    sources: Sequence[Source],
    *,
    folder: Path,
    root: Path,
    granted: Mapping[str, str],
    withheld: Mapping[str, str],
) -> None:
    """Raises `NotGranted` if the sources use a path outside `root`, a `withheld` variable or a grant.

    Call this before `load_project`, with the same `folder`. `root` must be resolved.
    """
    variables = with_dotenv(_GrantedVariables(granted, withheld), folder, root)
    document = Reader({}, root).read(sources, folder, variables)
    for keys in [*document["secrets"].values(), *document["configs"].values()]:
        if path := get_text(keys, "file"):
            check_inside(root, Path(path))
    for name, service in document["services"].items():
        with errors_in(f"services.{name}"):
            _check_service(service, root)


def _check_service(service: dict[str, Any], root: Path) -> None:
    if grants := GRANTS & as_mapping("x-sandboxd", service.get("x-sandboxd")).keys():
        raise NotGranted(f"sets `x-sandboxd.{min(grants)}`, which is for the user to choose")
    if build := service.get("build"):
        context = Path(build.get("context") or build["x-folder"])
        check_inside(root, context)
        check_inside(root, resolve(context, get_text(build, "dockerfile") or "."))
    for volume in service.get("volumes", {}).values():
        # `check_keys` refuses the Docker socket to everyone, and has better advice.
        if volume["type"] == "bind" and not volume["source"].endswith("/docker.sock"):
            check_inside(root, Path(volume["source"]))
    for env_file in service.get("env_file", []):
        check_inside(root, env_file.path)
        if env_file.path.exists():
            # The file's values can use variables too.
            env_file.read()
