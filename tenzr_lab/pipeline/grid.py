"""The grid of a sweep: its axes, and the arrays that `--input` resizes at each point."""

import dataclasses
import itertools
import math
import numbers
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tenzr_lab.compat import arrays
from tenzr_lab.errors import LimitError
from tenzr_lab.pipeline import spelling
from tenzr_lab.timing.table import COLUMNS, Point
from tenzr_lab.units import clip

MAX_POINTS = 1000
_DTYPE_NAMES = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128"
DTYPES = {
    name: getattr(jnp, full)
    for full in (*_DTYPE_NAMES.split(), "bool_")
    for name in (arrays.short_dtype(jnp.dtype(getattr(jnp, full))), full)
}
"""Each dtype by its short name and by its full name, as in `f32` and `float32`."""
_WORDS = {"True": True, "False": False, "None": None}
_LOWER_CASE_WORDS = {"true": True, "false": False, "none": None}
_MODULE = re.compile(r"\b(?:jnp|np|jax\.numpy|numpy|math)\.(?=[A-Za-z])")
# JAX cannot take a larger Python int unless jax_enable_x64 is on.
_MAX_SIZE = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Axis:
    name: str
    values: tuple[Any, ...]


def parse_axis(text: str, variables: Mapping[str, Any] | None = None) -> Axis:
    """The axis for `n=16,128`, `n=16..1024` or `dtype=f32,bf16`. A dtype stays text until `bound` is called.

    What the variable holds in `variables` decides whether `true` is text, and whether `1e3` is a float.

    Raises:
        ValueError: the text is malformed or ambiguous.
    """
    typed, equals, listed = spelling.plain(text).partition("=")
    if not equals or (name := spelling.variable(typed)) is None:
        raise ValueError(f"a sweep looks like n=16,128 or n=16..1024; got {clip(text, 60)!r}")
    spelling.check_no_thousands(listed)
    old = (variables or {}).get(name, 0)  # An axis that is not a variable is a size or a dtype of an --input.
    words = _words(listed)
    found = [value for word in words for value in _values(word, text, isinstance(old, str))]
    if isinstance(old, numbers.Integral):
        found = _as_sizes(found, words)
    return Axis(name, tuple({repr(value): value for value in found}.values()))


def _as_sizes(values: list[Any], words: list[str]) -> list[Any]:
    """Floats become ints if they are all whole and written as `1e3` is. Someone who writes `1000.0` means a float."""
    floats = [value for value in values if isinstance(value, float)]
    if any(not value.is_integer() or abs(value) > _MAX_SIZE for value in floats):
        return values
    if any(word.startswith("float(") or re.fullmatch(r"[^eE.]*\.[^eE.]*", _MODULE.sub("", word)) for word in words):
        return values
    return [int(value) if isinstance(value, float) else value for value in values]


def _words(listed: str) -> list[str]:
    """The text of each value. Spaces do not separate arbitrary words, one of which may be a mistyped flag."""
    listed = re.sub(r" ?(\*\*|[*^]|\.\.+) ?", r"\1", spelling.without_brackets(listed.rstrip(",; ")))
    words = []
    for item in re.split("[,;]", listed.rstrip(",; ")):
        parts = [part.strip("'\"") for part in item.split()]
        is_known = all(not p.isidentifier() or dtype_named(p) or p.lower() in _LOWER_CASE_WORDS for p in parts)
        words += parts if parts and (is_known or len(parts) == 1) else [item.strip()]
    return words


def _values(word: str, text: str, is_for_text: bool) -> list[Any]:
    if ".." in word:
        return _doubling(word)
    if word in _WORDS:
        return [_WORDS[word]]
    if is_for_text and word.isidentifier():
        return [word]
    if dtype := dtype_named(word):
        return [dtype]
    if word.lower() in _LOWER_CASE_WORDS:
        return [_LOWER_CASE_WORDS[word.lower()]]
    if (number := spelling.number(re.sub(r"float\(['\"]?(.*?)['\"]?\)", r"\1", _MODULE.sub("", word)))) is not None:
        return [float(number) if "float" in word else number]
    if word.isidentifier():
        return [word]
    raise ValueError(
        f"{clip(word, 40)!r} in {clip(text, 60)!r} is not a number, a range, a dtype or a word; "
        "list values with commas, as in 16,1e3,2**10, or give a range such as 16..1024"
    )


def _doubling(word: str) -> list[int]:
    low, high = (spelling.whole_number(end) for end in re.split(r"\.\.+", word, maxsplit=1))
    if low is None or high is None or not 0 < low <= high < 10**18:
        raise ValueError(
            f"a range doubles from a positive whole number to a larger one, as in 16..1024; got {clip(word, 60)!r}"
        )
    return [*itertools.takewhile(high.__gt__, (low << step for step in itertools.count())), high]


def dtype_named(word: str) -> str | None:
    """The key in `DTYPES` for `f32`, `F32` or `jnp.float32`."""
    name = _MODULE.sub("", word).lower()
    return name if name in DTYPES else None


def bound(value: Any, old: Any) -> Any:
    """The object for a value typed on the magic's line: `f32` becomes a dtype, unless the variable held text."""
    if not isinstance(value, str) or isinstance(old, str) or value not in DTYPES:
        return value
    check_dtype(DTYPES[value])
    return DTYPES[value]


def is_dtype(value: Any) -> bool:
    """Whether a value of an axis is a floating dtype, or the name of one."""
    dtype = DTYPES.get(value) if isinstance(value, str) else value
    return isinstance(dtype, (type, np.dtype)) and dtype is not float and jnp.issubdtype(dtype, jnp.inexact)


def check_dtype(dtype: Any) -> None:
    """Raises `ValueError` for a 64-bit dtype while x64 is off: JAX would use 32 bits, and the row would not say so."""
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"{jnp.dtype(dtype)} cannot be used while jax_enable_x64 is off")


def from_mapping(axes: Mapping[str, Iterable[Any]]) -> list[Axis]:
    """The axes of `tz.sweep`. Their names become keywords, so they are normalised as Python does its own."""
    if not isinstance(axes, Mapping) or not axes:
        raise ValueError(f"axes maps names to values, as in {{'n': [16, 128]}}; got {clip(repr(axes), 60)}")
    found = []
    for name, values in axes.items():
        if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
            raise ValueError(f"the axis {name} needs a list of values, got {clip(repr(values), 60)}")
        # One more than the limit is enough to refuse, and the values may have no end.
        taken = itertools.islice(values.tolist() if hasattr(values, "tolist") else values, MAX_POINTS + 1)
        found.append(Axis(spelling.variable(str(name)) or name, tuple(taken)))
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


_SPEC = re.compile(r"([^=:]+)[=:]([^\[(]*)(\[.*\]|\(.*\))[,;]?")


@dataclasses.dataclass(frozen=True)
class InputSpec:
    """One `--input`: the variable to resize, and its new dtype and shape."""

    name: str
    dtype: str | None
    """A dtype, or the axis that gives one."""
    dimensions: tuple[tuple[str, ...], ...]
    """The factors of each dimension, which are numbers and names."""

    def names(self) -> set[str]:
        words = {factor for dimension in self.dimensions for factor in dimension if factor.isidentifier()}
        return words | ({self.dtype} if self.dtype and self.dtype not in DTYPES else set())

    def resolve(self, values: Mapping[str, Any], old_dtype: Any) -> tuple[tuple[int, ...], Any]:
        """The shape and dtype at one point. Raises `ValueError` if a name's value does not fit its place."""

        def size(factor: str) -> int:
            value = values[factor] if factor.isidentifier() else int(factor)
            if isinstance(value, float) and value.is_integer():
                value = int(value)
            if isinstance(value, bool) or not isinstance(value, (int, np.integer)) or value < 0:
                raise ValueError(
                    f"{factor} is a size of {self.name}, so it must be a whole number; got {clip(repr(value), 40)}"
                )
            return int(value)

        shape = tuple(math.prod(map(size, dimension)) for dimension in self.dimensions)
        if self.dtype is None:
            return shape, old_dtype
        chosen = DTYPES.get(self.dtype) or values[self.dtype]
        try:
            dtype = np.dtype(DTYPES.get(chosen, chosen) if isinstance(chosen, str) else chosen)
        except TypeError:
            raise ValueError(f"{self.dtype} is the dtype of {self.name}; got {clip(repr(chosen), 40)}") from None
        check_dtype(dtype)
        return shape, dtype


def parse_input(text: str, names: Collection[str] = ()) -> InputSpec:
    """The input for `x=f32[n,64]`. A word in `names`, the variables and axes, is never read as a dtype.

    Raises:
        ValueError: the text is malformed or ambiguous.
    """
    malformed = ValueError(
        f"an input is a variable and a shape, such as x=f32[n,64] or x=[2*n]; got {clip(text, 60)!r}"
    )
    match = _SPEC.fullmatch(spelling.plain(text))
    if match is None or (name := spelling.variable(match[1])) is None:
        raise malformed
    typed, shape = match[2].strip(), spelling.without_brackets(match[3]).removesuffix(",")
    dtype = spelling.variable(typed)
    if dtype not in names:
        dtype = dtype_named(typed) or dtype
    spelling.check_no_thousands(shape)
    sizes = shape.split(",") if shape else []
    dimensions = tuple(tuple(map(_factor, re.split(r"(?<!\*)\*(?!\*)", size))) for size in sizes)
    if (typed and dtype is None) or not all(map(all, dimensions)):
        raise malformed
    return InputSpec(name, dtype, dimensions)


def _factor(text: str) -> str:
    """A name, or a whole number in digits. It is empty if the text is neither."""
    if name := spelling.variable(text):
        return name
    size = spelling.whole_number(text)
    return str(size) if size is not None and 0 <= size < 10**18 else ""


def resample(array: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """An array of this shape with values from `array`, so that indices stay in range and signs stay as they are.

    Whole slices are drawn along each axis that grows, which keeps a row that sums to one doing so.
    """
    is_key = arrays.key_storage(array) is not None
    data, rng = arrays.to_host(array), np.random.default_rng(0)
    if len(shape) == array.ndim:
        for axis, (old, new) in enumerate(zip(array.shape, shape, strict=True)):
            data = data.take(np.arange(new) if new <= old else rng.integers(old, size=new), axis)
    else:
        data = data.reshape(array.size, *data.shape[array.ndim :])[rng.integers(array.size, size=shape)]
    if isinstance(array, np.ndarray):
        return np.array(data, dtype)
    result = jax.random.wrap_key_data(data, impl=jax.random.key_impl(array)) if is_key else np.asarray(data, dtype)
    return jax.device_put(result, array.sharding if array.committed else None)
