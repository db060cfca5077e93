"""Reads the files that `env_file` names, and the file `.env` beside a compose file."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from dotenv.parser import parse_stream

from sandboxd._compose.variables import interpolate, refuse_unset


class WithDefaults(Mapping[str, str]):
    """The `variables`, and for the names that they lack, those of some env files.

    A file `.env` often holds a user's keys for other programs, so the files are read only if they are needed.
    """

    def __init__(self, variables: Mapping[str, str], paths: Sequence[Path]) -> None:
        self._variables, self._paths = variables, paths

    @cached_property
    def _defaults(self) -> dict[str, str]:
        files = (read_env_file(path, self._variables) for path in self._paths)
        return {name: value for file in files for name, value in file.items()}

    def __getitem__(self, name: str) -> str:
        return self._variables[name] if name in self._variables else self._defaults[name]

    def __iter__(self) -> Iterator[str]:
        return iter({**self._defaults, **self._variables})

    def __len__(self) -> int:
        return sum(1 for _ in self)


def read_env_file(path: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the file's variables. Their values can use `variables`, and those of earlier lines."""
    values: dict[str, str] = {}
    try:
        with path.open(encoding="utf-8-sig") as stream:
            entries = list(parse_stream(stream))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8") from None
    except OSError as error:
        raise ValueError(f"cannot read the `env_file` {path}: {error.strerror}") from None
    known = ChainMap(variables, values)  # type: ignore[arg-type]  # Nothing writes to `variables`.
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
                values[entry.key] = interpolate(entry.value, known, refuse_unset)
            except ValueError:
                raise ValueError(f"{where} has an unset or malformed variable; write $$ for a $") from None
    return values
