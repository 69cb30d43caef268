"""The axes of a sweep, and their grid."""

import dataclasses
import itertools
import keyword
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from tenzr_lab.errors import LimitError
from tenzr_lab.timing.table import COLUMNS, Point
from tenzr_lab.units import clip

MAX_POINTS = 1000
_SHORT_DTYPES = {
    **{
        f"{letter}{bits}": f"{word}{bits}" for letter, word in (("i", "int"), ("u", "uint")) for bits in (8, 16, 32, 64)
    },
    **{
        "f16": "float16",
        "bf16": "bfloat16",
        "f32": "float32",
        "f64": "float64",
        "c64": "complex64",
        "c128": "complex128",
    },
}
DTYPES = {
    name: getattr(jnp, full) for short, full in (*_SHORT_DTYPES.items(), ("bool", "bool_")) for name in (short, full)
}
_WORDS = {"True": True, "False": False, "None": None}


@dataclasses.dataclass(frozen=True)
class Axis:
    name: str
    values: tuple[Any, ...]


def parse(text: str) -> Axis:
    """`n=16,128`, `n=16..1024` or `dtype=f32,bf16`. A dtype stays text here; `bound` gives its object.

    Raises:
        ValueError: the text is malformed.
    """
    name, equals, values = text.partition("=")
    if not equals or not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"a sweep looks like n=16,128 or n=16..1024; got {clip(text, 60)!r}")
    found = [value for word in values.split(",") for value in _values(word.strip(), text)]
    return Axis(name, tuple({repr(value): value for value in found}.values()))


def _values(word: str, text: str) -> list[Any]:
    if ".." in word:
        ends = re.fullmatch(r"([0-9]{1,18})\.\.([0-9]{1,18})", word)
        if ends is None or not 0 < int(ends[1]) <= int(ends[2]):
            raise ValueError(
                f"a range doubles from a positive whole number to a larger one, as in 16..1024; got {word!r}"
            )
        low, high = int(ends[1]), int(ends[2])
        return [*itertools.takewhile(lambda value: value < high, (low << step for step in itertools.count())), high]
    if word.isidentifier():
        return [_WORDS.get(word, word)]
    for number in (int, float):
        try:
            return [number(word)]
        except ValueError:
            continue
    raise ValueError(f"{clip(word, 40)!r} in {clip(text, 60)!r} is not a number, a range, a dtype or a word")


def bound(value: Any, old: Any) -> Any:
    """What a variable is set to for a value that was typed on the magic's line. One that holds text gets text."""
    if not isinstance(value, str) or isinstance(old, str) or value not in DTYPES:
        return value
    check_dtype(DTYPES[value])
    return DTYPES[value]


def check_dtype(dtype: Any) -> None:
    """JAX would quietly use 32 bits, and the row would have the wrong label."""
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"{jnp.dtype(dtype)} cannot be used while jax_enable_x64 is off")


def from_mapping(axes: Mapping[str, Iterable[Any]]) -> list[Axis]:
    if not isinstance(axes, Mapping) or not axes:
        raise ValueError(f"axes maps names to values, as in {{'n': [16, 128]}}; got {clip(repr(axes), 60)}")
    found = []
    for name, values in axes.items():
        if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
            raise ValueError(f"the axis {name} needs a list of values, got {clip(repr(values), 60)}")
        # One more than the limit is enough to refuse, and the values may have no end.
        taken = itertools.islice(values.tolist() if hasattr(values, "tolist") else values, MAX_POINTS + 1)
        found.append(Axis(name, tuple(taken)))
    return found


def grid(axes: Iterable[Axis]) -> list[Point]:
    """Every combination, with the last axis varying fastest.

    Raises:
        ValueError: an axis is empty, repeated, or has the name of one of the table's columns.
        LimitError: there are too many points.
    """
    axes = list(axes)
    for index, axis in enumerate(axes):
        if not axis.values:
            raise ValueError(f"the axis {axis.name} has no values")
        if axis.name in (*COLUMNS, "point"):
            raise ValueError(f"the timing table has a column called {axis.name}; give the axis another name")
        if any(axis.name == other.name for other in axes[:index]):
            raise ValueError(f"the axis {axis.name} is given twice; list its values once, with commas")
    if math.prod(len(axis.values) for axis in axes) > MAX_POINTS:
        raise LimitError(
            f"the grid is over the limit of {MAX_POINTS:,} points; use fewer values, or a range such as 16..1024"
        )
    return list(itertools.product(*([(axis.name, value) for value in axis.values] for axis in axes)))
