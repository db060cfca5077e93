"""Checks git's config, index and `.git` files for `_git_filter`. Their content decides if they are safe."""

import re
from contextlib import suppress

MAX_CONFIG_BYTES = 1 << 20
MAX_INDEX_BYTES = 256 << 20
MAX_PATH_BYTES = 4096

FORMAT_SETTING = re.compile(
    r"\[core\](filemode|bare|logallrefupdates|ignorecase|symlinks|precomposeunicode)=(true|false)"
    r"|\[extensions\](objectformat=(sha1|sha256)|refstorage=(files|reftable))"
)
SUBMODULE_POINTER = re.compile(rb"gitdir: (\.\./)+\.git/modules(/(?!\.\.?(/|\n|\Z))[^/\\\0\r\n]+)+\n?")
# HFS+ ignores these characters in a name.
IGNORED_CHARACTERS = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")


def is_dot_git(name: str) -> bool:
    """Returns whether any filesystem treats this name as `.git`."""
    return re.split(r"[:\\]", IGNORED_CHARACTERS.sub("", name))[0].rstrip(". ").lower() in (".git", "git~1")


def is_submodule_pointer(content: bytes) -> bool:
    """Returns whether a `.git` file points into `.git/modules` of a parent folder, which is filtered too."""
    return SUBMODULE_POINTER.fullmatch(content) is not None


def sanitize_config(content: bytes) -> tuple[bytes, bool]:
    """Returns a config with only the settings that describe the repository's format.

    The second value is true if no other setting had to be dropped.
    """
    sections: dict[str, dict[str, str]] = {"[core]": {}}
    section, is_unchanged = "", True
    for line in content.decode(errors="replace").lower().split("\n"):
        line = "".join(line.split())
        if line.startswith("["):
            section = line
            is_unchanged &= line in ("[core]", "[extensions]")
        elif FORMAT_SETTING.fullmatch(section + line):
            key, value = line.split("=")
            sections.setdefault(section, {})[key] = value
        elif line and not line.startswith("repositoryformatversion="):
            is_unchanged = False
    sections["[core]"]["repositoryformatversion"] = "1" if "[extensions]" in sections else "0"
    text = "".join(
        f"{name}\n" + "".join(f"\t{key} = {value}\n" for key, value in settings.items())
        for name, settings in sections.items()
    )
    return text.encode(), is_unchanged


def object_id_size(config: bytes) -> int:
    """Returns the size in bytes of an object id in the repository that has this config."""
    return 32 if b"objectformat = sha256" in sanitize_config(config)[0] else 20


def is_safe_index(index: bytes, hash_size: int) -> bool:
    """Returns whether every path in a git index stays in the work tree.

    Git trusts the paths in its index: `git checkout .` would write an entry named `.git/hooks/x`.
    """
    # With the EOIE extension, git finds entries by their offsets, so it could find entries that this parser
    # does not see.
    if index[:7] != b"DIRC\0\0\0" or b"EOIE" in index[-80:]:
        return False
    with suppress(IndexError, ValueError):
        version, position, path = index[7], 12, b""
        for _ in range(int.from_bytes(index[8:12])):
            start, position = position, position + 40 + hash_size
            flags = index[position] << 8 | index[position + 1]
            position += 4 if flags & 0x4000 else 2
            kept = 0
            if version == 4:
                # Version 4 stores a path as a number of bytes to drop from the end of the previous path,
                # followed by a suffix to append.
                dropped = index[position] & 0x7F
                if index[position] & 0x80:
                    position += 1
                    dropped = (dropped + 1) << 7 | index[position]
                if index[position] & 0x80 or dropped > len(path):
                    return False
                kept, position = len(path) - dropped, position + 1
            end = index.index(b"\0", position)
            path = path[:kept] + index[position:end]
            if min(len(path), 0xFFF) != flags & 0xFFF or not _is_in_work_tree(path):
                return False
            position = end + 1 if version == 4 else start + (end - start + 8 & ~7)
        return version in (2, 3, 4)
    return False


def _is_in_work_tree(path: bytes) -> bool:
    names = re.split(r"[/\\]", path.decode(errors="replace"))
    is_relative = not path.startswith((b"/", b"\\"))
    return len(path) <= MAX_PATH_BYTES and is_relative and not any(n == ".." or is_dot_git(n) for n in names)
