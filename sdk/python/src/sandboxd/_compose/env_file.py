"""Reads the files that `env_file` names, and the file `.env` beside a compose file."""

from collections.abc import Mapping
from pathlib import Path

from dotenv.parser import parse_stream

from sandboxd._compose.variables import interpolate


def read_env_file(path: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the file's variables. Their values can use `variables`, and those of earlier lines."""
    values: dict[str, str] = {}
    try:
        with path.open(encoding="utf-8-sig") as stream:
            entries = list(parse_stream(stream))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8") from None
    # The errors quote no part of the file, because it may hold credentials and Inspect logs errors.
    for entry in entries:
        where = f"line {entry.original.line} of {path}"
        if entry.error:
            raise ValueError(f"{where} is not of the form NAME=VALUE")
        if entry.key is None:
            continue
        if entry.value is None:
            values |= {entry.key: variables[entry.key]} if entry.key in variables else {}
        elif entry.original.string.partition("=")[2].lstrip().startswith("'"):
            values[entry.key] = entry.value
        else:
            try:
                values[entry.key] = interpolate(entry.value, {**values, **variables})
            except ValueError:
                raise ValueError(f"{where} has an unset or malformed variable; write $$ for a $") from None
    return values
