"""Converts a service's `volumes`, `tmpfs`, `secrets` and `configs` to what a Run mounts."""

import hashlib
import posixpath
from typing import Any

from sandboxd import Mount, Tmpfs, Volume
from sandboxd._arguments import to_size
from sandboxd._compose.values import as_list, as_mapping, as_number, as_text, get_bool, get_text

# Where a secret or a config appears if its target is not an absolute path.
DEFAULT_FOLDERS = {"secrets": "/run/secrets", "configs": "/"}
# These options of a tmpfs are the default, or would only forbid something.
IGNORED_TMPFS_OPTIONS = {"rw", "exec", "noexec", "nosuid", "nodev", "noatime", "relatime", "uid=0", "gid=0"}


def parse_mounts(service: dict[str, Any], document: dict[str, Any]) -> list[Mount]:
    mounts = [
        Mount(volume["source"], volume["target"], not get_bool(volume, "read_only"))
        for volume in _of_type(service, "bind")
    ]
    for section, folder in DEFAULT_FOLDERS.items():
        for entry in as_list(service.get(section)):
            keys = entry if isinstance(entry, dict) else {"source": entry}
            name = as_text(f"{section}.source", keys.get("source"))
            if not (path := document[section].get(name, {}).get("file")):
                raise ValueError(
                    f"`{section}` names {name}, which needs a `file` in the top-level `{section}`"
                )
            mounts.append(Mount(path, posixpath.join(folder, get_text(keys, "target") or name)))
    return mounts


def parse_volumes(name: str, service: dict[str, Any], document: dict[str, Any]) -> list[Volume]:
    volumes = []
    for keys in _of_type(service, "volume"):
        source, target = get_text(keys, "source"), keys["target"]
        if source and source not in document["volumes"]:
            raise ValueError(f"the volume {source} is missing from the top-level `volumes`")
        settings = document["volumes"].get(source, {}).get("x-sandboxd") or {}
        size = to_size("x-sandboxd.size", get_text(settings, "size") or 0) or None
        source = source or f"anonymous-{hashlib.sha256(f'{name}:{target}'.encode()).hexdigest()[:12]}"
        volumes.append(Volume(source, target, get_bool(keys, "read_only"), size))
    return volumes


def parse_nocopy_volumes(service: dict[str, Any]) -> list[str]:
    volumes = _of_type(service, "volume")
    return [keys["source"] for keys in volumes if get_bool(keys.get("volume") or {}, "nocopy")]


def parse_tmpfs(service: dict[str, Any]) -> list[Tmpfs]:
    folders = {}
    for text in service.get("tmpfs", []):
        target, _, rest = text.partition(":")
        options = (option for option in rest.split(",") if option and option not in IGNORED_TMPFS_OPTIONS)
        keys = {key: value for key, _, value in (option.partition("=") for option in options)}
        if unknown := keys.keys() - {"size", "mode"}:
            raise ValueError(f"sandboxd cannot honour {min(unknown)} in `tmpfs`; it takes size and mode")
        folders[target] = _tmpfs(target, keys, 8)
    for volume in _of_type(service, "tmpfs"):
        keys = as_mapping("volumes.tmpfs", volume.get("tmpfs"))
        # Here the mode is a YAML integer, which is octal only if it starts with a zero.
        base = 8 if str(keys.get("mode")).startswith("0") else 10
        folders[volume["target"]] = _tmpfs(volume["target"], keys, base)
    return list(folders.values())


def _tmpfs(target: str, keys: dict[str, Any], base: int) -> Tmpfs:
    size, mode = get_text(keys, "size"), get_text(keys, "mode")
    return Tmpfs(
        target,
        to_size("tmpfs.size", size or 0) or None,
        as_number("tmpfs.mode", mode, lambda text: int(text, base)) if mode else None,
    )


def _of_type(service: dict[str, Any], kind: str) -> list[dict[str, Any]]:
    return [volume for volume in service.get("volumes", {}).values() if volume["type"] == kind]
