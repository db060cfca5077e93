"""Substitutes `${NAME}` and its variants in a compose file."""

import re
from collections.abc import Mapping
from typing import Any

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
# The last alternative matches a `${` that the others cannot parse, such as a nested reference.
REFERENCE = re.compile(rf"\$(?:(\$)|({NAME})|\{{({NAME})(?:(:?)([-?+])([^$}}]*))?\}}|\{{)")


def used_names(node: object) -> set[str]:
    """Returns the names of the variables to which parsed YAML refers."""
    return {match[2] or match[3] for match in REFERENCE.finditer(str(node)) if match[2] or match[3]}


def check_path_variables(paths: object, untrusted: Mapping[str, str], *, must_be_relative: bool) -> None:
    """Rejects a value with which a dataset could move a path out of the folder that the task names."""
    for name in used_names(paths) & untrusted.keys():
        value = untrusted[name]
        is_absolute = value.startswith(("/", "~"))
        if not value or ":" in value or ".." in value.split("/") or (must_be_relative and is_absolute):
            raise ValueError(f"{name} is part of a path, and cannot be {value!r}")


def interpolate(node: Any, variables: Mapping[str, str]) -> Any:
    """Substitutes variables in the values of parsed YAML, so that no variable can add a key."""
    match node:
        case dict():
            return {key: interpolate(value, variables) for key, value in node.items()}
        case list():
            return [interpolate(value, variables) for value in node]
        case str():
            return REFERENCE.sub(lambda match: _expand_reference(match, variables), node)
    return node


def _expand_reference(match: re.Match[str], variables: Mapping[str, str]) -> str:
    dollar, bare, braced, colon, operator, word = match.groups()
    if dollar:
        return "$"
    if not (name := bare or braced):
        raise ValueError(f"{match.string!r} has a nested or malformed variable")
    value = variables.get(name)
    if value is None or (colon and not value):
        if operator in ("-", "+"):
            return word if operator == "-" else ""
        raise ValueError(f"the variable {name} is not set" + (f": {word}" if word else ""))
    return word if operator == "+" else value
