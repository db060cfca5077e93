"""Reads single values of a compose document. Every scalar in it is a text or None."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import ValidationError

T = TypeVar("T")


class ComposeError(ValueError):
    """A compose project is malformed, asks for something that a Run cannot do, or has failed to start."""


class NotGranted(Exception):
    """A compose file from a third party reaches for something that its user has not granted."""


@contextmanager
def errors_in(place: str) -> Iterator[None]:
    """Raises the block's complaints about a value as a `ComposeError` whose message starts with `place`."""
    try:
        yield
    except ValidationError as error:
        problems = (f"`x-sandboxd.{'.'.join(map(str, e['loc']))}`: {e['msg']}" for e in error.errors())
        raise ComposeError(f"{place}: {'; '.join(problems)}") from None
    except ValueError as error:
        raise ComposeError(f"{place}: {error}") from None


def as_mapping(key: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise ValueError(f"`{key}` must be a mapping")
    return dict(value or {})


def as_list(value: object) -> list[Any]:
    """Returns a list as it is, and any other value as the only item of a list."""
    return value if isinstance(value, list) else [] if value is None else [value]


def as_text(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"`{key}` must be a text")
    return value


def as_texts(key: str, value: object) -> list[str]:
    if not all(isinstance(item, str) for item in as_list(value)):
        raise ValueError(f"`{key}` must be a list of texts")
    return as_list(value)


def as_number(key: str, value: object, convert: Callable[[str], T]) -> T:
    try:
        return convert(as_text(key, value))
    except ValueError:
        raise ValueError(f"`{key}` has {value!r}, which is not a number of the right kind") from None


def get_text(table: Mapping[str, Any], key: str) -> str | None:
    """Returns None for a key that is absent or empty."""
    return None if table.get(key) in (None, "") else as_text(key, table[key])


def get_bool(table: Mapping[str, Any], key: str, default: bool = False) -> bool:
    text = (get_text(table, key) or str(default)).lower()
    if text not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"`{key}` must be true or false, and is {table[key]!r}")
    return text in ("true", "yes", "on", "1")
