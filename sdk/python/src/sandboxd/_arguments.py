"""Checks and converts single arguments of the public methods.

Each function takes the argument's name, and puts it in the `TypeError` or `ValueError` that it raises.
Protobuf's own errors name neither the argument nor the value.
"""

import math
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from numbers import Integral, Real
from pathlib import PurePath
from typing import TypeVar

from google.protobuf.duration_pb2 import Duration

from sandboxd._units import NANOSECONDS_PER_SECOND, parse_duration, parse_size

Seconds = float | timedelta | str
"""A duration, as a number of seconds, as a `timedelta`, or as text such as "10m" or "1h 30m"."""
Size = int | str
"""A size, as a number of bytes or as text such as "256M". Units are powers of 1024."""
Port = int | str
"""A TCP port, as a number or as its digits."""
LocalPath = str | os.PathLike[str]
"""A path on this machine."""
RunPath = str | os.PathLike[str]
"""A path in a Run."""

# The longest duration that protobuf can carry, which is 10,000 years.
MAX_DURATION_SECONDS = 315_576_000_000

T = TypeVar("T")


def wrong_type(name: str, expected: str, value: object, *, is_secret: bool = False) -> TypeError:
    """Returns the error for a value of the wrong type. It shows the value, unless that may be a secret."""
    kind = type(value).__name__
    found = "None" if value is None else kind if is_secret else f"{kind} {reprlib.repr(value)}"
    return TypeError(f"{name} takes {expected}, not {found}")


def optional(convert: Callable[[str, object], T], name: str, value: object) -> T | None:
    """Converts an argument for which None means that it was left out."""
    return None if value is None else convert(name, value)


def to_text(name: str, value: object, *, is_secret: bool = False) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, "a str", value, is_secret=is_secret)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name}: the character at index {error.start} cannot be encoded as UTF-8") from None
    return value


def to_secret_text(name: str, value: object) -> str:
    return to_text(name, value, is_secret=True)


def to_bytes(name: str, value: object) -> bytes:
    if isinstance(value, str):
        return to_text(name, value).encode()
    if isinstance(value, bytes):
        return value
    try:
        return bytes(memoryview(value))  # type: ignore[arg-type]
    except TypeError:
        raise wrong_type(name, "bytes or a str", value, is_secret=True) from None


def to_local_path(name: str, value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str):
        raise wrong_type(name, "a str or a Path", value)
    return path


def to_run_path(name: str, value: object, *, is_secret: bool = False) -> str:
    """Converts a path in a Run, or a text that may be one. A Run uses slashes, whatever this system uses."""
    if not isinstance(value, str | os.PathLike):
        raise wrong_type(name, "a str or a Path", value, is_secret=is_secret)
    return to_text(name, value.as_posix() if isinstance(value, PurePath) else to_local_path(name, value))


def to_flag(name: str, value: object) -> bool:
    """Converts a switch, which is off if it is None. Text is refused, because "false" would be true."""
    if value not in (None, False, True):
        raise wrong_type(name, "True or False", value)
    return bool(value)


def to_integer(name: str, value: object, *, bits: int = 64, expected: str = "an int") -> int:
    """Converts a number for a signed protobuf field of `bits` bits."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise wrong_type(name, expected, value)
    if abs(int(value)) >= 1 << bits - 1:
        raise ValueError(f"{name}: {value} is out of range")
    return int(value)


def to_int32(name: str, value: object) -> int:
    return to_integer(name, value, bits=32)


def to_count(name: str, value: object) -> int:
    """Converts a whole number that the command line takes too, so it may be given as its digits."""
    return to_integer(name, _parse(name, _parse_digits, value) if isinstance(value, str) else value)


def to_number(name: str, value: object, *, expected: str = "a number") -> float:
    if isinstance(value, str):
        return _parse(name, float, value)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise wrong_type(name, expected, value)
    return float(value)


def to_port(name: str, value: object, *, lowest: int = 1) -> int:
    port = to_count(name, value)
    if not lowest <= port < 1 << 16:
        raise ValueError(f"{name}: there is no port {port}; give {lowest} to 65535")
    return port


def to_size(name: str, value: object) -> int:
    if isinstance(value, str):
        return _parse(name, parse_size, value)
    size = to_integer(name, value, expected='a number of bytes as an int, or a size such as "256M"')
    if size < 0:
        raise ValueError(f"{name}: {size} is not a size, because it is negative")
    return size


def to_seconds(name: str, value: object) -> float:
    """Converts a duration that only the SDK itself uses, so it may be `math.inf`."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, str):
        return _parse(name, parse_duration, value)
    seconds = to_number(name, value, expected='a number of seconds, a timedelta or a duration such as "10m"')
    if math.isnan(seconds):
        raise ValueError(f"{name}: nan is not a duration")
    return seconds


def to_duration(name: str, value: object) -> Duration:
    """Converts a duration that is sent to the daemon."""
    seconds = to_seconds(name, value)
    if abs(seconds) > MAX_DURATION_SECONDS:
        raise ValueError(f"{name}: {value!r} is longer than 10,000 years")
    duration = Duration()
    duration.FromNanoseconds(round(seconds * NANOSECONDS_PER_SECOND))
    return duration


def to_list(
    convert: Callable[[str, object], T], name: str, values: object, *, is_secret: bool = False
) -> list[T]:
    """Converts each item of a list, which is empty if it is None.

    A single string is refused. Read as a list of characters, "*.example.com" would include the rule "*".
    """
    if values is None:
        return []
    if isinstance(values, str) and not is_secret:
        raise TypeError(f"{name} takes a list; write [{values!r}]")
    if isinstance(values, str | bytes | bytearray | memoryview | Mapping) or not isinstance(values, Iterable):
        raise wrong_type(name, "a list", values, is_secret=is_secret)
    return [convert(f"{name}[{index}]", value) for index, value in enumerate(values)]


def to_mapping(name: str, value: object) -> dict[str, str]:
    """Converts labels or variables, which are empty if they are None. An error never shows a value."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise wrong_type(name, "a dict", value, is_secret=True)
    return {
        to_text(f"a key of {name}", key): to_run_path(f"{name}[{key!r}]", item, is_secret=True)
        for key, item in value.items()
    }


def _parse(name: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _parse_digits(text: str) -> int:
    if not (text.isascii() and text.removeprefix("+").isdigit()):
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)
