"""The figures that a budget can limit, and limits as people type them."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tenzr_lab import units
from tenzr_lab.pipeline import spelling
from tenzr_lab.pipeline.options import suggestion

_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_BYTES = {f"{prefix}{unit}": scale for prefix, scale in _PREFIXES.items() for unit in ("", "b")}
_BYTES |= {f"{prefix}{unit}": 1024.0**power for power, prefix in enumerate("kmgtp", 1) for unit in ("i", "ib")}
_BYTES |= {"byte": 1.0, "bytes": 1.0}
_FLOPS = {f"{prefix}{unit}": scale for prefix, scale in _PREFIXES.items() for unit in ("", "flop", "flops")}


class Figure(NamedTuple):
    label: str
    show: Callable[[float], str]
    units: Mapping[str, float]
    example: str


def _count(value: float) -> str:
    return f"{value:,.2f}".rstrip("0").removesuffix(".")


FIGURES = {
    "ops": Figure("ops", _count, {"": 1.0}, "20"),
    "kernels": Figure("kernels", _count, {"": 1.0}, "2"),
    "collectives": Figure("collectives", _count, {"": 1.0}, "0"),
    "compiles": Figure("compiles", _count, {"": 1.0}, "1"),
    "flops": Figure("FLOPs", units.quantity, _FLOPS, '2e9 or "2 GFLOP"'),
    "traffic_bytes": Figure("memory traffic", units.size, _BYTES, '5e7 or "50MB"'),
    "peak_bytes": Figure("peak memory", units.size, _BYTES, '5e7 or "50MB"'),
}
Limits = Mapping[str, float | None]
"""Each limit by the name of its figure. None leaves a figure out of the comparison with a baseline."""


def read(given: Mapping[str, object]) -> Limits:
    """The limits as numbers. Raises `TypeError` for an unknown figure, and `ValueError` for an invalid amount."""
    limits: dict[str, float | None] = {}
    for name, value in given.items():
        if name not in FIGURES:
            raise TypeError(f"{name} is not a figure that can be limited; {suggestion(name, FIGURES)}")
        limit = limits[name] = None if value is None else spelling.amount(value, FIGURES[name].units)
        if value is not None and (limit is None or not 0 <= limit < math.inf):
            comma = "; a comma is ambiguous, so leave it out or write a decimal point" if "," in str(value) else ""
            raise ValueError(f"{name} takes an amount such as {FIGURES[name].example}, got {value!r}{comma}")
    return limits


def tolerance(value: object) -> float:
    """A fraction, from `0.05` or `"5%"`."""
    is_percentage = isinstance(value, str) and spelling.plain(value).endswith("%")
    found = spelling.amount(spelling.plain(str(value)).removesuffix("%") if is_percentage else value, {"": 1.0})
    if found is None or not 0 <= found < math.inf:
        raise ValueError(f'tolerance takes a fraction such as 0.05, or "5%"; got {value!r}')
    if found > 1 and not is_percentage and not isinstance(value, float):
        raise ValueError(f'tolerance={value!r} is ambiguous; write "{found:g}%", or the fraction {found / 100:g}')
    return found / 100 if is_percentage else found
