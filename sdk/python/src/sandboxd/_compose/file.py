"""Reads compose files into one document, with their variables, `extends` and `include` resolved."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandboxd._compose.env_file import WithDefaults
from sandboxd._compose.merge import KeyPath, merge, parse_yaml, to_document
from sandboxd._compose.normalize import normalize, resolve
from sandboxd._compose.values import NotGranted, as_list, as_mapping, as_text, as_texts, errors_in, get_text
from sandboxd._compose.variables import check_path_variables, interpolate

Source = Path | Mapping[str, Any]
"""A compose file, or what its YAML would give."""

SECTIONS = ("services", "networks", "volumes", "secrets", "configs")


def describe(source: Source) -> str:
    return str(source) if isinstance(source, Path) else "the compose config"


def check_inside(root: Path | None, path: Path) -> None:
    if root and not Path(os.path.realpath(path)).is_relative_to(root):
        raise NotGranted(f"uses {path}, which leads out of {root}")


def with_dotenv(variables: Mapping[str, str], folder: Path, root: Path | None = None) -> Mapping[str, str]:
    check_inside(root, folder / ".env")
    return WithDefaults(variables, [folder / ".env"]) if (folder / ".env").is_file() else variables


@dataclass
class _File:
    """One source, with its variables expanded."""

    source: Source
    folder: Path
    variables: Mapping[str, str]
    document: dict[str, Any]
    discarded: list[KeyPath]


@dataclass
class Reader:
    """Reads the files of one project. A dataset has chosen the values of the `untrusted` variables."""

    untrusted: Mapping[str, str]
    root: Path | None = None
    """If this is set, only the files beneath it are read."""
    unset_variables: set[str] = field(default_factory=set)

    def read(
        self,
        sources: Sequence[Source],
        folder: Path,
        variables: Mapping[str, str],
        outer: Sequence[Path] = (),
    ) -> dict[str, Any]:
        """Merges the sources. `outer` has the files that are in the middle of including them."""
        document: dict[str, Any] = {section: {} for section in SECTIONS}
        for source in sources:
            with errors_in(describe(source)):
                file = self._open(source, folder, variables)
                services = {name: self._service(file, name, []) for name in file.document["services"]}
                document = merge(document, file.document | {"services": services}, file.discarded)
        with errors_in(", ".join(dict.fromkeys(map(describe, sources)))):
            for entry in document.pop("include", []):
                _add_included(document, self._include(entry, folder, variables, outer))
        return document

    def _open(self, source: Source, folder: Path, variables: Mapping[str, str]) -> _File:
        discarded: list[KeyPath] = []
        if isinstance(source, Path):
            check_inside(self.root, source)
        try:
            parsed = parse_yaml(source.read_bytes()) if isinstance(source, Path) else source
        except OSError as error:
            raise ValueError(f"cannot read {source}: {error.strerror}") from None
        if not isinstance(document := to_document(parsed, discarded), dict):
            raise ValueError("it must be a mapping with `services`")
        document |= {section: as_mapping(section, document.get(section)) for section in SECTIONS}
        self._check_paths(document, variables)
        document = interpolate(document, variables, self.unset_variables.add)
        document["include"] = as_list(document.get("include"))
        for section in SECTIONS:
            for name, keys in document[section].items():
                document[section][name] = keys = as_mapping(f"{section}.{name}", keys)
                if section in ("secrets", "configs") and (path := get_text(keys, "file")):
                    keys["file"] = str(resolve(folder, path))
        return _File(source, folder, variables, document, discarded)

    def _check_paths(self, document: dict[str, Any], variables: Mapping[str, str]) -> None:
        # The daemon checks a mount against the profile, but this process reads the other paths itself.
        mounts, own = [document["secrets"], document["configs"]], [document.get("include")]
        for name, service in document["services"].items():
            keys = as_mapping(f"services.{name}", service)
            build = keys.get("build")
            mounts += [keys.get("volumes")]
            own += [keys.get("env_file"), keys.get("extends")]
            own += [build.get("context"), build.get("dockerfile")] if isinstance(build, dict) else [build]
        check_path_variables(mounts, variables, self.untrusted, must_be_relative=False)
        check_path_variables(own, variables, self.untrusted, must_be_relative=True)

    def _service(self, file: _File, name: str, extending: list[tuple[Source, str]]) -> dict[str, Any]:
        """Returns a service in its long syntax, merged over the one that it extends."""
        with errors_in(f"services.{name}"):
            if name not in file.document["services"]:
                raise ValueError(f"{describe(file.source)} has no such service to extend")
            if (file.source, name) in extending:
                raise ValueError("`extends` forms a cycle")
            service = normalize(file.document["services"][name], file.folder, file.variables)
            if not (extends := service.pop("extends", None)):
                return service
            keys = {"service": extends} if isinstance(extends, str) else as_mapping("extends", extends)
            base_file, base_name = file, as_text("extends.service", keys.get("service"))
            if relative := get_text(keys, "file"):
                path = resolve(file.folder, relative)
                base_file = self._open(path, path.parent, file.variables)
            base = self._service(base_file, base_name, [*extending, (file.source, name)])
            discarded = [path[2:] for path in file.discarded if path[:2] == ("services", name) and path[2:]]
            return merge(base, service, discarded)

    def _include(
        self, entry: object, folder: Path, variables: Mapping[str, str], outer: Sequence[Path]
    ) -> dict[str, Any]:
        keys = {"path": entry} if isinstance(entry, str) else as_mapping("include", entry)
        paths = [resolve(folder, path) for path in as_texts("include.path", keys.get("path"))]
        if not paths or keys.keys() - {"path", "project_directory", "env_file"}:
            raise ValueError("`include` takes a `path`, a `project_directory` and an `env_file`")
        if set(paths) & set(outer):
            raise ValueError("`include` forms a cycle")
        own_folder = resolve(folder, get_text(keys, "project_directory") or str(paths[0].parent))
        env_files = [resolve(folder, path) for path in as_texts("include.env_file", keys.get("env_file"))]
        for path in env_files:
            check_inside(self.root, path)
        if env_files:
            variables = WithDefaults(variables, env_files)
        else:
            variables = with_dotenv(variables, own_folder, self.root)
        return self.read(paths, own_folder, variables, [*outer, *paths])


def _add_included(document: dict[str, Any], included: dict[str, Any]) -> None:
    for section in SECTIONS:
        for name, keys in included.get(section, {}).items():
            if document.setdefault(section, {}).setdefault(name, keys) != keys:
                raise ValueError(f"{section}.{name} is defined differently in an included file")
    # Any other key is kept so that it is checked.
    document |= {key: value for key, value in included.items() if key not in document}
