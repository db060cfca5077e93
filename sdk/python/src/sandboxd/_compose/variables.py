"""Substitutes `${NAME}` and its variants in a compose file."""

import re
from collections.abc import Callable, Mapping
from typing import Any

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
REFERENCE = re.compile(rf"\$(?:(\$)|({NAME})|\{{)")
INSIDE_BRACES = re.compile(rf"({NAME})(?:(:?)([-?+])(.*))?", re.DOTALL)
NAME_IN_REFERENCE = re.compile(rf"\$(?:\$|\{{?({NAME}))")

OnUnset = Callable[[str], None]
"""What is called with the name of a variable that is not set and has no default. It expands to nothing."""


def refuse_unset(name: str) -> None:
    raise ValueError(f"the variable {name} is not set")


def check_path_variables(
    paths: object, variables: Mapping[str, str], untrusted: Mapping[str, str], *, must_be_relative: bool
) -> None:
    """Rejects a variable that is not set, or with which a dataset could move a path out of its folder."""
    interpolate(paths, variables, refuse_unset)
    for name in set(NAME_IN_REFERENCE.findall(str(paths))) & untrusted.keys():
        value = untrusted[name]
        is_absolute = value.startswith(("/", "~"))
        if not value or ":" in value or ".." in value.split("/") or (must_be_relative and is_absolute):
            raise ValueError(f"{name} is part of a path, and cannot be {value!r}")


def interpolate(node: Any, variables: Mapping[str, str], on_unset: OnUnset) -> Any:
    """Substitutes variables in the values of parsed YAML, so that no variable can add a key."""
    match node:
        case dict():
            return {key: interpolate(value, variables, on_unset) for key, value in node.items()}
        case list():
            return [interpolate(value, variables, on_unset) for value in node]
        case str():
            return _expand(node, variables, on_unset)
    return node


def _expand(text: str, variables: Mapping[str, str], on_unset: OnUnset) -> str:
    parts, position = [], 0
    while match := REFERENCE.search(text, position):
        parts.append(text[position : match.start()])
        position = match.end()
        if match[1]:
            parts.append("$")
            continue
        reference = match[2]
        if not reference:
            reference = _up_to_closing_brace(text[position:])
            position += len(reference) + 1
        if not (inside := INSIDE_BRACES.fullmatch(reference)):
            raise ValueError(f"{text!r} has a malformed variable; write $$ for a $")
        parts.append(_value_of(inside, variables, on_unset))
    return "".join(parts) + text[position:]


def _up_to_closing_brace(text: str) -> str:
    """Returns the text before the brace that closes a reference, or an empty text if there is none."""
    depth = 1
    for brace in re.finditer(r"[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[: brace.start()]
    return ""


def _value_of(reference: re.Match[str], variables: Mapping[str, str], on_unset: OnUnset) -> str:
    name, colon, operator, word = reference.groups()
    value = variables.get(name)
    if value is not None and (value or not colon):
        return _expand(word, variables, on_unset) if operator == "+" else value
    if operator == "?":
        reason = _expand(word, variables, on_unset)
        raise ValueError(f"the variable {name} is not set" + (f": {reason}" if reason else ""))
    if not operator:
        on_unset(name)
    return _expand(word, variables, on_unset) if operator == "-" else ""
