"""Parses a `.dockerignore` file, and decides which paths of a build context it leaves out.

The last pattern that matches a path or one of its folders decides. All patterns are compiled into one
nondeterministic automaton, so no pattern can make matching slow, as it could with a regular expression. The
command line does the same in crates/parsers/src/dockerignore.rs.
"""

import enum
import functools
import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

State = frozenset[int]
"""The positions in the list of tokens that the text so far can lead to."""

_MEMBER = r"(\\.|[^\\\]-])"
_RANGE = re.compile(rf"{_MEMBER}(?:-{_MEMBER})?")
_PIECE = re.compile(rf"\*\*/?|\\.|\[(?P<negated>\^?+)(?P<ranges>(?:{_RANGE.pattern})++)\]|.")


class _Kind(enum.Enum):
    SLASH = enum.auto()
    NAME = enum.auto()
    """Any number of characters other than a slash."""
    ANYTHING = enum.auto()
    """Any number of characters."""
    OPTIONAL = enum.auto()
    """The next two tokens may be skipped together."""
    END = enum.auto()


class _One(NamedTuple):
    """One character of a name that is in one of the ranges, or in none of them if `is_negated` is set."""

    ranges: list[tuple[str, str]]
    is_negated: bool = False


class IgnoreRules:
    """The compiled patterns of one file. A bad pattern raises a `ValueError` that starts with `label`."""

    def __init__(self, content: bytes = b"", label: str = "") -> None:
        # The tokens of all patterns, in order, each with whether its pattern is an exception.
        self._tokens: list[tuple[_Kind | _One, bool]] = []
        self._step = functools.lru_cache(1 << 14)(self._compute_step)
        starts = []
        text = content.decode(errors="replace").lstrip("\ufeff")
        for number, line in enumerate(re.split("\r\n|\r|\n", text), 1):
            if line.strip() and not line.startswith("#"):
                starts.append(len(self._tokens))
                try:
                    self._add(line.strip())
                except ValueError as error:
                    raise ValueError(f"{label}:{number}: {error}") from None
        self.start = self._with_skips(starts)
        """The state of the empty path."""

    def advance(self, state: State, text: str) -> State:
        """Returns the state of the path that is the path of `state` followed by `text`."""
        return functools.reduce(self._step, text, state)

    def ignores(self, path: State) -> bool:
        return self._is_latest_an_exclusion(at for at in path if self._tokens[at][0] is _Kind.END)

    def ignores_all_in(self, folder: State) -> bool:
        """Returns whether everything is ignored in a folder, given the state of its path and a slash."""
        return self._is_latest_an_exclusion(
            at for at in folder if self._tokens[at][1] or self._tokens[at][0] is _Kind.END
        )

    def _is_latest_an_exclusion(self, positions: Iterable[int]) -> bool:
        latest = max(positions, default=None)
        return latest is not None and not self._tokens[latest][1]

    def _add(self, line: str) -> None:
        if "\0" in line or "\ufffd" in line:
            raise ValueError("it is not UTF-8; save the file as UTF-8")
        if line == "!":
            raise ValueError("`!` needs a pattern after it")
        # The context itself cannot be ignored, and no path in it is named `.`.
        pattern = posixpath.normpath(line.removeprefix("!").strip()).lstrip("/") or "."
        self._tokens += [(token, line.startswith("!")) for token in _compile(pattern)]

    def _compute_step(self, state: State, character: str) -> State:
        reached = []
        for position in state:
            match self._tokens[position][0], character == "/":
                case _One(ranges, is_negated), False:
                    if any(first <= character <= last for first, last in ranges) != is_negated:
                        reached.append(position + 1)
                case _Kind.SLASH, True:
                    reached.append(position + 1)
                case (_Kind.NAME, False) | (_Kind.ANYTHING, _):
                    reached.append(position)
        return self._with_skips(reached)

    def _with_skips(self, pending: list[int]) -> State:
        """Adds the positions that can be reached without reading a character."""
        reached = set()
        while pending:
            if (position := pending.pop()) not in reached:
                reached.add(position)
                match self._tokens[position][0]:
                    case _Kind.NAME | _Kind.ANYTHING:
                        pending.append(position + 1)
                    case _Kind.OPTIONAL:
                        pending += [position + 1, position + 3]
        return frozenset(reached)


def _compile(pattern: str) -> list[_Kind | _One]:
    tokens: list[_Kind | _One] = []
    for piece in _PIECE.finditer(pattern):
        ranges = [(first[-1], (last or first)[-1]) for first, last in _RANGE.findall(piece["ranges"] or "")]
        if piece[0] == "[" or any(first > last for first, last in ranges):
            raise ValueError("a `[` starts no valid set of characters")
        match piece[0]:
            case "**" | "**/":
                # Docker reads a leading `**` before plain text, as in `**.log`, as any prefix.
                is_prefix = not tokens and piece[0] == "**" and set(pattern[2:]).isdisjoint("*?[]\\")
                if is_prefix or piece.end() == len(pattern):
                    tokens.append(_Kind.ANYTHING)
                else:
                    tokens += [_Kind.OPTIONAL, _Kind.ANYTHING, _Kind.SLASH]
            case "*":
                tokens.append(_Kind.NAME)
            case "?":
                tokens.append(_One([], is_negated=True))
            case "\\":
                raise ValueError("it ends with a backslash")
            case "/" | "\\/":
                tokens.append(_Kind.SLASH)
            case text:
                tokens.append(_One(ranges or [(text[-1], text[-1])], bool(piece["negated"])))
    # A pattern that matches a folder also matches all that is beneath it.
    return [*tokens, _Kind.OPTIONAL, _Kind.SLASH, _Kind.ANYTHING, _Kind.END]
