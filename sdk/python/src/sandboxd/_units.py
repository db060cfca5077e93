"""Parses sizes and durations that are written as text.

The command line accepts the same texts, with the same values. Its parsers are in crates/model/src/units.rs.
"""

import re

NANOSECONDS_PER_SECOND = 10**9

_SECONDS_PER_UNIT = {
    "s sec secs second seconds": 1,
    "m min mins minute minutes": 60,
    "h hr hrs hour hours": 3600,
    "d day days": 86_400,
    "w wk wks week weeks": 7 * 86_400,
    "M month months": 2_630_016,  # 30.44 days
    "y yr yrs year years": 31_557_600,  # 365.25 days
}
_NANOSECONDS_PER_UNIT = {
    **dict.fromkeys(["ns", "nsec", "nanos"], 1),
    **dict.fromkeys(["us", "µs", "usec"], 10**3),
    **dict.fromkeys(["ms", "msec", "millis"], 10**6),
    **{
        unit: seconds * NANOSECONDS_PER_SECOND
        for units, seconds in _SECONDS_PER_UNIT.items()
        for unit in units.split()
    },
}

_DECIMAL = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_SIZE = re.compile(rf"({_DECIMAL})\s*(?:([KMGTkmgt])[Ii]?)?[Bb]?")
_BARE_SECONDS = re.compile(rf"[-+]?{_DECIMAL}(?:[Ee][-+]?[0-9]+)?")
# One number with its unit, such as the "1.5h" in "1.5h 10s".
_DURATION_TERM = re.compile(r"([0-9][0-9\s]*)(?:\.\s*([0-9][0-9\s]*))?([A-Za-zµ]+)\s*")


def parse_size(text: str) -> int:
    """Returns the bytes in a size. "256M", "256m", "256MB" and "256MiB" are the same, and "256" is bytes."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size; write one such as 512MiB or 2G")
    size = float(match[1]) * (1 << 10 * " KMGT".index((match[2] or " ").upper()))
    if size >= 1 << 63:
        raise ValueError(f"{text!r} is too large")
    return int(size)


def parse_duration(text: str) -> float:
    """Returns the seconds in a duration such as "500ms" or "1h 30m". A bare number is seconds."""
    trimmed = text.strip()
    seconds = float(trimmed) if _BARE_SECONDS.fullmatch(trimmed) else _add_terms(trimmed)
    if seconds is None or not 0 <= seconds < 1 << 64:
        raise ValueError(f"{text!r} is not a duration; write one such as 500ms, 30s or 1h")
    return seconds


def _add_terms(text: str) -> float | None:
    """Returns the sum of the terms in `text` in seconds, or None if `text` does not consist of terms."""
    total = position = 0
    while (term := _DURATION_TERM.match(text, position)) and term[3] in _NANOSECONDS_PER_UNIT:
        whole, fraction = ("".join(digits.split()) for digits in term.groups("")[:2])
        unit = _NANOSECONDS_PER_UNIT[term[3]]
        nanoseconds, remainder = divmod(int(whole + fraction) * unit, 10 ** len(fraction))
        # The command line does not round. A term must come to whole nanoseconds, and to whole seconds if its
        # unit is an hour or longer.
        precision = NANOSECONDS_PER_SECOND if unit >= _NANOSECONDS_PER_UNIT["h"] else 1
        if remainder or nanoseconds % precision or (fraction and unit == 1) or int(whole) >= 1 << 64:
            return None
        total, position = total + nanoseconds, term.end()
    return total / NANOSECONDS_PER_SECOND if text and position == len(text) else None
