"""Compose's `${NAME}` and its variants."""

import os
import re
from collections.abc import Mapping
from typing import Any

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
# The last branch is a `${` that none of the others can read, such as a nested one.
REFERENCE = re.compile(rf"\$(?:(\$)|({NAME})|\{{({NAME})(?:(:?)([-?+])([^$}}]*))?\}}|\{{)")


def for_sample(metadata: Mapping[str, object]) -> dict[str, str]:
    """The same names as Inspect gives to Docker."""
    named = {
        f"SAMPLE_METADATA_{str(key).replace(' ', '_').upper()}": str(value) for key, value in metadata.items()
    }
    return {**os.environ, **named}


def check_paths(volumes: object, variables: Mapping[str, str]) -> None:
    """A dataset must not steer a mount out of the folder that the task has named."""
    for name in re.findall(r"SAMPLE_METADATA_\w+", str(volumes)):
        value = variables.get(name, "unset")
        if not value or ":" in value or ".." in value.split("/"):
            raise ValueError(f"{name} is part of a volume, and cannot be {value!r}")


def interpolate(node: Any, variables: Mapping[str, str]) -> Any:
    """In parsed values alone, so that no variable can add a key."""
    match node:
        case dict():
            return {key: interpolate(value, variables) for key, value in node.items()}
        case list():
            return [interpolate(value, variables) for value in node]
        case str():
            return REFERENCE.sub(lambda match: _value_of(match, variables), node)
    return node


def _value_of(match: re.Match[str], variables: Mapping[str, str]) -> str:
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
