"""Removes from a download anything that git on this machine would execute or be redirected by.

`AsyncFiles.download` calls it before the download is moved into place. A git directory keeps only what is
known to be plain data. The command line applies the same rules.
"""

import os
import re
import shutil
from enum import Enum
from pathlib import Path

from sandboxd import _git_files
from sandboxd._git_files import MAX_CONFIG_BYTES, MAX_INDEX_BYTES, is_dot_git

# The folders and the files that hold only data. Both patterns match a path relative to a git directory.
DATA_FOLDER = re.compile(
    r"(branches|hooks|info|lfs|logs|objects|objects/([0-9a-f]{2}|pack|info|info/commit-graphs)|reftable"
    r"|(refs|logs/refs|lfs/objects|modules)(/.+)?)/",
    re.DOTALL,
)
DATA_FILE = re.compile(
    r"(|ORIG_|FETCH_|MERGE_|CHERRY_PICK_|REVERT_)HEAD|AUTO_MERGE|MERGE_MODE|(MERGE_|SQUASH_|COMMIT_EDIT)MSG"
    r"|description|packed-refs|shallow|info/(exclude|refs)|logs/HEAD|objects/info/(packs|commit-graph)"
    r"|(refs|logs/refs|reftable|lfs/objects|objects/([0-9a-f]{2}|pack|info/commit-graphs))/.+",
    re.DOTALL,
)
# The names, in lower case, by which git recognizes a git directory.
GIT_DIRECTORY_MARKERS = {"head", "objects", "refs", "commondir"}


class Area(Enum):
    """A location that is not a data folder of a git directory."""

    OUTSIDE = "outside of any git directory"
    BLOCKED = "in a part of a git directory where nothing may be written"


# Where a folder is. A string means that the folder is in a git directory, and is its path relative to that
# directory, with a slash after each name.
Location = Area | str


def filter_download(staged: Path, destination: Path) -> list[Path]:
    """Filters `staged`, which holds what will be moved into `destination`. Both paths must be resolved.

    Returns the paths in `staged` that were removed, and the git configs from which settings were removed.
    """
    parent_location: Location = Area.OUTSIDE
    for folder in reversed(destination.parents):
        parent_location = _locate(parent_location, folder, _is_git_directory(_markers(folder)))
    left_out: list[Path] = []
    _filter_folder(staged, destination, parent_location, left_out)
    return left_out


def _markers(folder: Path) -> set[str]:
    return {name.lower() for name in ("HEAD", "objects", "refs", "commondir") if _is_marker(folder / name)}


def _is_marker(path: Path) -> bool:
    name = path.name.lower()
    is_folder_named_head = name == "head" and os.path.isdir(path) and not os.path.islink(path)
    return name in GIT_DIRECTORY_MARKERS and os.path.lexists(path) and not is_folder_named_head


def _is_git_directory(markers: set[str]) -> bool:
    """Git recognizes a git directory by its contents, whatever the directory's name is."""
    return markers >= {"head", "objects", "refs"} or markers >= {"head", "commondir"}


def _locate(parent_location: Location, folder: Path, is_git_directory: bool) -> Location:
    """Returns the location of `folder`, given the location of its parent."""
    if is_git_directory or is_dot_git(folder.name):
        is_submodule = (
            isinstance(parent_location, str)
            and parent_location.startswith("modules/")
            and not is_dot_git(folder.name)
        )
        return "" if parent_location is Area.OUTSIDE or is_submodule else Area.BLOCKED
    # The user may keep a work tree inside a bare repository.
    if parent_location is Area.OUTSIDE or os.path.lexists(folder / ".git"):
        return Area.OUTSIDE
    if isinstance(parent_location, str) and DATA_FOLDER.fullmatch(path := f"{parent_location}{folder.name}/"):
        return path
    return Area.BLOCKED


def _filter_folder(staged: Path, destination: Path, parent_location: Location, left_out: list[Path]) -> None:
    """Filters one folder recursively, and adds the paths that it removes or changes to `left_out`."""

    def remove(path: Path) -> None:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        left_out.append(path)

    new_markers, existing_markers = (
        [path for path in staged.iterdir() if _is_marker(path)],
        _markers(destination),
    )
    is_git_directory = _is_git_directory(existing_markers | {path.name.lower() for path in new_markers})
    if is_git_directory and not (_is_git_directory(existing_markers) or is_dot_git(destination.name)):
        # The files that are already in the destination were never filtered, so the download must not turn
        # that folder into a git directory.
        if destination.is_dir() and any(not staged.is_relative_to(path) for path in destination.iterdir()):
            for path in new_markers:
                remove(path)
            is_git_directory = False
    location = _locate(parent_location, destination, is_git_directory)

    # Sorting puts `config` before `index`, which cannot be parsed without the config's hash size.
    for path in sorted(staged.iterdir()):
        target = destination / path.name
        if path.is_symlink():
            names = [path.name, *path.readlink().parts]
            is_safe = location is Area.OUTSIDE and not any(map(is_dot_git, names))
        elif path.is_dir():
            if is_safe := _locate(location, target, False) is not Area.BLOCKED:
                _filter_folder(path, target, location, left_out)
        elif location is Area.OUTSIDE:
            is_safe = not is_dot_git(path.name) or (
                not os.path.lexists(target)
                and _git_files.is_submodule_pointer(_read_or_empty(path, MAX_CONFIG_BYTES))
            )
        elif location == "hooks/" and path.suffix == ".sample":
            # Every repository has these sample hooks, so their removal is not reported.
            path.unlink()
            continue
        elif location == "" and path.name == "config":
            if is_safe := not any(os.path.lexists(destination / name) for name in ("config", "index")):
                config, is_unchanged = _git_files.sanitize_config(_read_or_empty(path, MAX_CONFIG_BYTES))
                # Unlink the file first, so that any other hard links to it keep their content.
                path.unlink()
                path.write_bytes(config)
                left_out += [] if is_unchanged else [path]
        elif location == "" and (path.name == "index" or path.name.startswith("sharedindex.")):
            config = _read_or_empty(destination / "config", MAX_CONFIG_BYTES) or _read_or_empty(
                staged / "config", MAX_CONFIG_BYTES
            )
            is_safe = _git_files.is_safe_index(
                _read_or_empty(path, MAX_INDEX_BYTES), _git_files.object_id_size(config)
            )
        else:
            is_safe = isinstance(location, str) and DATA_FILE.fullmatch(location + path.name) is not None
        if not is_safe:
            remove(path)


def _read_or_empty(path: Path, max_bytes: int) -> bytes:
    """Returns the content of a file, or no bytes if the file is missing or too large."""
    return path.read_bytes() if path.is_file() and path.stat().st_size <= max_bytes else b""
