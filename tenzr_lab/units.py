"""Figures and text as they are shown to people."""

import math
import re

UNKNOWN = "?"


def significant(value: float, digits: int = 3) -> str:
    """`value` rounded to `digits` significant digits, with no exponent."""
    if value == 0:
        return "0"
    rounded = float(f"{value:.{digits - 1}e}")
    return f"{rounded:,.{max(0, digits - 1 - math.floor(math.log10(abs(rounded))))}f}"


def seconds(value: float, digits: int = 2) -> str:
    """A duration such as `92 µs`."""
    return _scaled(value, digits, ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")))


def size(nbytes: float) -> str:
    """A number of bytes such as `22.0 MB`."""
    if nbytes < 1000:
        return f"{nbytes:.0f} B"
    return _scaled(nbytes, 3, ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")))


def quantity(value: float) -> str:
    """A large count such as `4.19 M`."""
    return f"{value:.0f}" if value < 1000 else _scaled(value, 3, ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")))


def _scaled(value: float, digits: int, units: tuple[tuple[float, str], ...]) -> str:
    if math.isnan(value):
        return UNKNOWN
    if value == 0:
        return f"0 {units[0][1]}"
    value = float(f"{value:.{digits - 1}e}")
    scale, unit = next((pair for pair in units if value >= pair[0]), units[-1])
    return f"{significant(value / scale, digits)} {unit}"


def count(number: int, noun: str) -> str:
    """A number with its noun, as in `1 hit` and `2 misses`."""
    ending = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{ending}"


def clip(text: str, limit: int) -> str:
    """`text`, cut to `limit` characters with an ellipsis."""
    return text if len(text) <= limit else text[: limit - 1] + "…"


def without_controls(text: str) -> str:
    """`text`, with nothing in it that a terminal would take for a command."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def listing(items: list[str], most: int = 3, separator: str = ", ") -> str:
    """The first few items, and how many were left out."""
    if len(items) == most + 1 and len(items[-1]) <= len("and 1 more"):
        most += 1
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + rest
