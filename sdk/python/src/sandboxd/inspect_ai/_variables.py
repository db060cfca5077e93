"""Substitutes `${NAME}` and its variants in a compose file, for `_compose`."""

import os
import re
from collections.abc import Mapping
from typing import Any

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
# The last alternative matches a `${` that the others cannot parse, such as a nested reference.
REFERENCE = re.compile(rf"\$(?:(\$)|({NAME})|\{{({NAME})(?:(:?)([-?+])([^$}}]*))?\}}|\{{)")


def sample_variables(metadata: Mapping[str, object]) -> dict[str, str]:
    """Returns the environment plus the sample's metadata, named as Inspect's Docker provider names it."""
    named = {
        f"SAMPLE_METADATA_{str(key).replace(' ', '_').upper()}": str(value) for key, value in metadata.items()
    }
    return {**os.environ, **named}


def check_volume_variables(volumes: object, variables: Mapping[str, str]) -> None:
    """Rejects metadata with which a dataset could move a mount out of the folder that the task names."""
    for name in re.findall(r"SAMPLE_METADATA_\w+", str(volumes)):
        value = variables.get(name, "unset")
        if not value or ":" in value or ".." in value.split("/"):
            raise ValueError(f"{name} is part of a volume, and cannot be {value!r}")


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
